//! Valid files to start from, so that no corpus has to be kept.

const NUMBERS: [&str; 6] =
    ["0", "65536", "2147483648", "4294967296", "99999999999", "18446744073709551615"];

/// Changes the first `size` bytes of `data`, or now and then one of `seeds` in their place. Most changes are
/// milder than the fuzzer's own, which tend to shift a file's offsets or to leave it no text.
pub fn mutate(seeds: &[Vec<u8>], data: &mut [u8], size: usize, most: usize, random: u32) -> usize {
    let mut state = u64::from(random);
    let mut below = |count: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 32) as usize % count
    };
    let seed = &seeds[below(seeds.len())];
    let mut file = if size < 8 || below(4) == 0 { seed.clone() } else { data[..size].to_vec() };
    let at = below(file.len());
    let run = at..file.len().min(at + below(8));
    let is_text = !file[2..].contains(&0);
    let kind = below(5);
    match kind {
        0 => {}
        1 if is_text => {
            if let Some(digit) = (at..file.len()).find(|&at| file[at].is_ascii_digit()) {
                file.splice(digit..=digit, NUMBERS[below(NUMBERS.len())].bytes());
            }
        }
        2 if is_text => drop(file.drain(run)),
        3 if is_text => {
            let piece = seed.iter().skip(below(seed.len())).take(below(32));
            file.splice(run, piece.copied());
        }
        _ if is_text => file[at] = b' ' + below(95) as u8,
        1 => file[run].fill(0xff),
        2 => file[at] ^= 1 << below(8),
        _ => file[at] = below(256) as u8,
    }
    let size = file.len().min(most);
    data[..size].copy_from_slice(&file[..size]);
    if kind == 0 { libfuzzer_sys::fuzzer_mutate(data, size, most.min(size + 32)) } else { size }
}

/// Puts its number before each file, by which a target knows what to take it for.
pub fn numbered(files: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Vec<u8>> {
    (0..).zip(files).map(|(number, file)| [&[number], file.as_ref()].concat()).collect()
}

/// Has the fuzzer start from the inputs that `$seeds` makes.
#[macro_export]
macro_rules! start_from {
    ($seeds:expr) => {
        static SEEDS: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new(|| $seeds);

        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, random: u32| {
            $crate::mutate(&SEEDS, data, size, most, random)
        });
    };
}
