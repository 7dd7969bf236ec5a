//! Choosing among cuBLASLt's algorithms by timing them.
//!
//! Only those compete that give the first one's bits on random inputs, and so sum in its order. A
//! choice therefore changes no result, and neither checkpoints nor other ranks need to know of it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use rushlight_ir::plan::{BUFFER_ALIGNMENT, Matmul, Place, Region};
use rushlight_ir::{DType, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::cublas::{Call, FULL_ALIGNMENT, Suggestion};
use crate::disk_cache::DiskCache;
use crate::driver::{Address, Context, Event, Stream, call};
use crate::graph::Graph;
use crate::kernels::{self, Source};
use crate::modules::{Function, Modules};
use crate::threads::lock;

/// The multiply-adds from which a better algorithm repays the search.
const WORTH_TIMING: usize = 1 << 28;
/// The multiply-adds of one measurement, which is about half a millisecond of an H100.
const TIMED_WORK: usize = 1 << 37;
const MOST_REPEATS: usize = 16;
const CANDIDATES: usize = 8;
const ROUNDS: usize = 3;
const KEPT_CHOICES: usize = 4096;

/// The choices made for one GPU.
pub(crate) struct Tuner {
    context: Context,
    choices: Mutex<HashMap<u128, Suggestion>>,
    disk: Option<DiskCache>,
}

/// Memory whose contents nobody needs, and the stream on which it is free.
pub(crate) struct Bench<'a> {
    pub memory: Range<Address>,
    pub stream: &'a Stream,
    pub modules: &'a Modules,
}

impl Tuner {
    pub fn new(context: Context) -> Tuner {
        Tuner { context, choices: Mutex::default(), disk: DiskCache::of_user() }
    }

    /// Gives `call` its fastest algorithm, unless it is small or does not fit on the bench.
    pub(super) fn tune(&self, call: &mut Call, bench: &Bench<'_>) -> Result<()> {
        let Matmul { batch, m, n, k, .. } = call.matmul;
        let work = (batch * m * n).saturating_mul(k);
        if work < WORTH_TIMING {
            return Ok(());
        }
        let trial = Trial::new(call);
        let (gpu, version) = (&self.context.card.info.name, call.library_version());
        // The workspace limits the candidates, and a part of a split matmul has that of the whole.
        let workspace = call.workspace_bytes;
        let key = xxh3_128(format!("{gpu} {version} {workspace} {:?}", trial.matmul).as_bytes());
        if let Some(&known) = lock(&self.choices).get(&key) {
            call.choice = known;
            return Ok(());
        }
        let candidates = call.suggestions(CANDIDATES)?;
        let stored = self.disk.as_ref().and_then(|disk| disk.read(key));
        call.choice = match candidates.iter().find(|c| Some(c.identity()) == stored) {
            Some(&known) => known,
            None if trial.bytes as u64 > bench.memory.end - bench.memory.start => return Ok(()),
            None => {
                let repeats = (TIMED_WORK / work).clamp(1, MOST_REPEATS);
                let best = trial.fastest(call, &candidates, repeats, bench)?;
                if let Some(disk) = &self.disk {
                    disk.write(key, &best.identity());
                }
                best
            }
        };
        let mut choices = lock(&self.choices);
        if choices.len() >= KEPT_CHOICES {
            choices.clear();
        }
        choices.insert(key, call.choice);
        Ok(())
    }
}

/// A matmul laid out on the bench: its inputs, then its output, workspace and digest.
struct Trial {
    matmul: Matmul,
    inputs: Vec<(Range<usize>, DType)>,
    output: Range<usize>,
    digest: usize,
    bytes: usize,
}

impl Trial {
    fn new(call: &Call) -> Trial {
        let mut matmul = call.matmul.clone();
        let Matmul { batch, m, n, k, input_dtype, output_dtype, .. } = matmul;
        let (mut spans, mut end) = (Vec::new(), 0);
        let mut lay_out = |place: &mut Place, last: usize, dtype: DType| {
            let (start, offset) = (end, end + place.offset % FULL_ALIGNMENT);
            *place = Place { region: Region::Arena(0), offset };
            end = (offset + (last + 1) * dtype.size()).next_multiple_of(BUFFER_ALIGNMENT);
            spans.push((start..end, dtype));
        };
        if let Some(bias) = &mut matmul.bias {
            lay_out(bias, n - 1, output_dtype);
        }
        for scale in matmul.scales.iter_mut().flatten() {
            lay_out(scale, 0, DType::F32);
        }
        let factors = [(&mut matmul.a, m, k, input_dtype), (&mut matmul.b, k, n, input_dtype)];
        let results = matmul.addend.iter_mut().chain([&mut matmul.output]);
        for (matrix, rows, cols, dtype) in
            factors.into_iter().chain(results.map(|matrix| (matrix, m, n, output_dtype)))
        {
            let last = matrix.position([batch - 1, rows - 1, cols - 1]);
            lay_out(&mut matrix.place, last, dtype);
        }
        let (output, _) = spans.pop().expect("the output comes last");
        let digest = output.end + call.workspace_bytes;
        Trial { matmul, inputs: spans, output, digest, bytes: digest + size_of::<u64>() }
    }

    fn fastest(
        &self,
        call: &Call,
        candidates: &[Suggestion],
        repeats: usize,
        bench: &Bench<'_>,
    ) -> Result<Suggestion> {
        let Bench { stream, modules, .. } = *bench;
        let at = |offset: usize| bench.memory.start + offset as u64;
        let addresses = super::addresses(&self.matmul, &|place| at(place.offset));
        // SAFETY: the trial fits on the bench, which is ours.
        let launch = |choice: &Suggestion, stream: &Stream| unsafe {
            call.queue_with(choice, addresses, at(self.output.end), stream)
        };
        let kernels = modules.load(&sources())?;
        for (span, dtype) in &self.inputs {
            let (random_bits, pattern) = match dtype {
                DType::BF16 => (0x80ff_80ff, 0x3f00_3f00),
                DType::U8 => (0x8f8f_8f8f, 0x3030_3030),
                DType::F16 => (0x87ff_87ff, 0x3800_3800),
                _ => (0x80ff_ffff, 0x3f00_0000),
            };
            let arguments = [at(span.start), span.len() as u64 / 4, random_bits, pattern];
            // SAFETY: these are the kernel's parameters, and the span lies on the bench.
            unsafe { kernels[0].launch(&arguments, stream)? };
        }
        let digest_of = |choice| self.digest_after(|| launch(choice, stream), &kernels[1], bench);
        let expected = digest_of(&call.choice)?;
        let mut rivals = Vec::new();
        for choice in candidates {
            if digest_of(choice).is_ok_and(|digest| digest == expected) {
                // Launched one by one, small products would show only the host's pace.
                let repeated =
                    |stream: &Stream| (0..repeats).try_for_each(|_| launch(choice, stream));
                rivals.push((*choice, Graph::capture(stream.context, repeated)?, 0.0));
            }
        }
        let [start, end] = [Event::timed(stream.context)?, Event::timed(stream.context)?];
        let rounds = if rivals.len() > 1 { ROUNDS } else { 0 };
        for _ in 0..rounds {
            for (_, graph, milliseconds) in &mut rivals {
                // The first run keeps the GPU busy while the second is queued.
                // SAFETY: the graph touches only the trial, which lies on the bench.
                unsafe {
                    graph.launch(stream)?;
                    start.record(stream)?;
                    graph.launch(stream)?;
                }
                end.record(stream)?;
                end.wait()?;
                *milliseconds += end.milliseconds_since(&start)? / (ROUNDS * repeats) as f32;
            }
        }
        let times: Vec<f32> = rivals.iter().map(|rival| rival.2).collect();
        log::debug!("{}: {times:.4?} ms, of {} algorithms", self.matmul, candidates.len());
        let best = rivals.iter().min_by(|a, b| a.2.total_cmp(&b.2));
        Ok(best.map_or(call.choice, |rival| rival.0))
    }

    fn digest_after(
        &self,
        multiply: impl Fn() -> Result<()>,
        digest: &Function,
        bench: &Bench<'_>,
    ) -> Result<u64> {
        let [output, total] =
            [self.output.start, self.digest].map(|at| bench.memory.start + at as u64);
        let (stream, mut value) = (bench.stream, 0u64);
        // SAFETY: the ranges lie on the bench, and `value` outlives the copy that is waited for.
        unsafe {
            stream.fill(output, self.bytes - self.output.start, 0)?;
            multiply()?;
            digest.launch(&[output, self.output.len() as u64 / 4, total], stream)?;
            let to = (&raw mut value).cast();
            call!(cuMemcpyDtoHAsync_v2(to, total, size_of::<u64>(), stream.raw()))?;
            stream.synchronize()?;
        }
        Ok(value)
    }
}

/// The kernels of `tune.cu`, in its order.
pub(crate) fn sources() -> [Source; 2] {
    ["scramble", "digest"].map(|name| Source {
        name: name.into(),
        code: [kernels::MACHINE, kernels::SCALAR, include_str!("tune.cu")].join("\n"),
        grid: [2048, 1, 1],
        block: [256, 1, 1],
        shared_bytes: 0,
    })
}
