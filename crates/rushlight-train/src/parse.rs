//! Parsers of the values that flags take.

type Parsed<T> = Result<T, &'static str>;

pub fn positive(text: &str) -> Parsed<usize> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number from 1 up")
}

pub fn non_negative(text: &str) -> Parsed<f64> {
    let range = 0.0..=f64::from(f32::MAX);
    text.parse()
        .ok()
        .filter(|value| range.contains(value))
        .ok_or("expected a finite number from 0 up")
}

pub fn fraction(text: &str) -> Parsed<f64> {
    non_negative(text)
        .ok()
        .filter(|&value| value < 1.0)
        .ok_or("expected a number from 0 to below 1")
}

pub(crate) fn share(text: &str) -> Parsed<f64> {
    non_negative(text).ok().filter(|&value| value <= 1.0).ok_or("expected a number from 0 to 1")
}

pub(crate) fn factor(text: &str) -> Parsed<f64> {
    let is_moderate = |value: &f64| (1e-9..=1e9).contains(value);
    text.parse().ok().filter(is_moderate).ok_or("expected a number from 1e-9 to 1e9")
}

pub(crate) fn probability(text: &str) -> Parsed<f64> {
    non_negative(text)
        .ok()
        .filter(|&value| value > 0.0 && value <= 1.0)
        .ok_or("expected a number above 0, up to 1")
}

pub(crate) fn gigabytes(text: &str) -> Parsed<f64> {
    let is_a_byte = |gigabytes: &f64| gigabytes * 1e9 >= 0.5;
    non_negative(text)
        .ok()
        .filter(is_a_byte)
        .ok_or("expected a number of gigabytes above 0, such as 7.5")
}

pub(crate) fn name(text: &str) -> Parsed<String> {
    Ok(text.trim().to_owned())
}
