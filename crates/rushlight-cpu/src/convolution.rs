//! Convolution as matrix products, with the image unfolded only a cache's worth at a time.
//!
//! Unfolded, a group's channels are a matrix with a row for each stop of the window and a column
//! for each weight of a filter.

use std::ops::Range;

use rushlight_ir::convolution::{ConvolutionProblem, Role};
use rushlight_ir::library::Call;
use rushlight_ir::{DType, Result};

use crate::isa::Isa;
use crate::launch::{Launch, Run};
use crate::matmul::{PRODUCTS_PER_CYCLE, Product, View, scratch_floats};
use crate::workers::{Job, Workers, carve, carved};

/// The largest part of the unfolded image that exists at once. It stays in the L2 cache.
const ROWS: usize = 192;
const COLS: usize = 384;

/// The fewest rows of a result that fill a micro-kernel's tile.
const STRIP: usize = 12;

/// A pass, cut into tasks that each write a part of one group's result.
struct Pass {
    problem: ConvolutionProblem,
    call: Call,
    /// A task's share of [`Pass::whole`]. No sum's order depends on it.
    share: usize,
    stops: [usize; 2],
    /// A group's channels and filters.
    channels: usize,
    filters: usize,
}

pub fn prepare(problem: ConvolutionProblem, call: Call, workers: &Workers) -> Result<Launch> {
    let ConvolutionProblem { channels, filters, groups, .. } = problem;
    let products = (problem.all_stops() * filters).saturating_mul(problem.filter_len());
    let cycles = products / PRODUCTS_PER_CYCLE;
    let (stops, channels, filters) = (problem.stops(), channels / groups, filters / groups);
    let mut pass = Pass { problem, call, share: 0, stops, channels, filters };
    let each = pass.whole().div_ceil(workers.threads_for(cycles).div_ceil(groups));
    pass.share = match problem.result {
        Role::Output => each.next_multiple_of(STRIP).min(ROWS),
        Role::Weight => even_part(each, COLS).next_multiple_of(STRIP),
        // Its sums run over blocks of stops, so where those begin must not depend on the threads.
        Role::Input => (ROWS / (stops[0] * stops[1])).max(1),
    };
    let job = Job { tasks: groups * pass.whole().div_ceil(pass.share), cycles };
    let longest = COLS.max(filters);
    let products = scratch_floats(workers.isa, COLS, longest, longest);
    workers.reserve(job, carved(pass.scratch_parts()) + products)?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| pass.run(run, task, scratch)))
}

/// The length of the fewest equal parts of `len` that are at most `most`.
fn even_part(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most))
}

fn parts(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let len = even_part(range.len(), most);
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// One group's part of each tensor, and what a task computes with.
struct Task<'a> {
    isa: Isa,
    /// `[pixels, channels]`.
    input: View,
    /// `[filters, filter length]`.
    weight: View,
    /// `[stops, filters]`.
    output: View,
    unfolded: &'a mut [f32],
    sums: &'a mut [f32],
    scratch: &'a mut [f32],
}

impl Pass {
    /// What the tasks of a group divide: stops, a filter's weights, or images.
    fn whole(&self) -> usize {
        let problem = &self.problem;
        match problem.result {
            Role::Output => problem.all_stops(),
            Role::Weight => problem.filter_len(),
            Role::Input => problem.batch,
        }
    }

    fn pixels(&self) -> usize {
        self.problem.image[0] * self.problem.image[1]
    }

    /// The floats for a part of the unfolded image, and for a task's result before it is rounded.
    fn scratch_parts(&self) -> [usize; 2] {
        let is_input = self.problem.result == Role::Input;
        let sums = if is_input { self.pixels() * self.channels } else { self.filters };
        [ROWS * COLS, self.share * sums]
    }

    fn run(&self, run: &Run<'_>, number: usize, scratch: &mut [f32]) {
        let problem = &self.problem;
        // Tasks are numbered over `[shares, groups]`.
        let (group, start) = (number % problem.groups, number / problem.groups * self.share);
        let share = start..self.whole().min(start + self.share);
        let view = |role: Role, pitch| {
            View::rows(run.address(self.call.place(role.into())), problem.dtype, pitch)
        };
        let ([unfolded, sums], scratch) = carve(scratch, self.scratch_parts());
        let task = Task {
            isa: run.workers.isa,
            input: view(Role::Input, problem.channels).at(0, group * self.channels),
            weight: view(Role::Weight, problem.filter_len()).at(group * self.filters, 0),
            output: view(Role::Output, problem.filters).at(0, group * self.filters),
            unfolded,
            sums,
            scratch,
        };
        // SAFETY: the plan's promise, and no other task has this share of this group.
        unsafe {
            match problem.result {
                Role::Output => self.output(task, share),
                Role::Weight => self.weight_gradient(task, share),
                Role::Input => self.input_gradient(task, share),
            }
        }
    }

    /// # Safety
    /// The tensors exist, and nothing else uses these stops of the output.
    unsafe fn output(&self, task: Task<'_>, stops: Range<usize>) {
        let (m, n, output) = (stops.len(), self.filters, task.output.at(stops.start, 0));
        let c = if output.dtype == DType::F32 { output } else { View::of(task.sums, n) };
        // SAFETY: the caller's promise.
        unsafe {
            for cols in parts(0..task.weight.pitch, COLS) {
                let a = self.unfold(task.isa, task.input, [&stops, &cols], task.unfolded);
                let b = task.weight.at(0, cols.start).transpose();
                Product { m, n, k: cols.len(), a, b, c, add: cols.start > 0 }
                    .run_blocked(task.isa, task.scratch);
            }
            if c != output {
                output.write(task.isa, &task.sums[..m * n], n);
            }
        }
    }

    /// Computes the transpose, for which the unfolded image need not be packed again.
    ///
    /// # Safety
    /// The tensors exist, and nothing else uses these columns of the weight.
    unsafe fn weight_gradient(&self, task: Task<'_>, cols: Range<usize>) {
        let (m, n) = (cols.len(), self.filters);
        // SAFETY: the caller's promise.
        unsafe {
            for stops in parts(0..self.problem.all_stops(), ROWS) {
                let a =
                    self.unfold(task.isa, task.input, [&stops, &cols], task.unfolded).transpose();
                let (b, c) = (task.output.at(stops.start, 0), View::of(task.sums, n));
                Product { m, n, k: stops.len(), a, b, c, add: stops.start > 0 }
                    .run_blocked(task.isa, task.scratch);
            }
            // The sums are `[columns, filters]`, so one filter's lie `n` apart.
            let line = &mut task.unfolded[..m];
            for filter in 0..n {
                let sums = task.sums[filter..].iter().step_by(n);
                line.iter_mut().zip(sums).for_each(|(to, sum)| *to = *sum);
                task.weight.at(filter, cols.start).write(task.isa, line, m);
            }
        }
    }

    /// # Safety
    /// The tensors exist, and nothing else uses these images of the input.
    unsafe fn input_gradient(&self, task: Task<'_>, images: Range<usize>) {
        let (per_image, first_pixel) =
            (self.stops[0] * self.stops[1], images.start * self.pixels());
        let sums = &mut task.sums[..images.len() * self.pixels() * self.channels];
        sums.fill(0.0);
        for stops in parts(images.start * per_image..images.end * per_image, ROWS) {
            for cols in parts(0..task.weight.pitch, COLS) {
                let (m, n, k) = (stops.len(), cols.len(), self.filters);
                let (a, b) = (task.output.at(stops.start, 0), task.weight.at(0, cols.start));
                let c = View::of(task.unfolded, n);
                // SAFETY: the caller's promise.
                unsafe {
                    Product { m, n, k, a, b, c, add: false }.run_blocked(task.isa, task.scratch)
                };
                task.isa.run(
                    #[inline(always)]
                    |_| {
                        self.runs(
                            [&stops, &cols],
                            #[inline(always)]
                            |part, from| {
                                let Some((pixel, channel)) = from else { return };
                                let to =
                                    &mut sums[(pixel - first_pixel) * self.channels + channel..];
                                to.iter_mut()
                                    .zip(&task.unfolded[part])
                                    .for_each(|(sum, x)| *sum += x);
                            },
                        )
                    },
                );
            }
        }
        // SAFETY: the caller's promise.
        unsafe { task.input.at(first_pixel, 0).write(task.isa, sums, self.channels) };
    }

    /// Writes these rows and columns of the unfolded `input` to the start of `to`.
    ///
    /// # Safety
    /// The input exists, and nothing writes it.
    unsafe fn unfold(
        &self,
        isa: Isa,
        input: View,
        block: [&Range<usize>; 2],
        to: &mut [f32],
    ) -> View {
        self.runs(block, |part, from| {
            let to = &mut to[part];
            let Some((pixel, channel)) = from else { return to.fill(0.0) };
            let from = input.at(pixel, channel);
            // SAFETY: the caller's promise.
            unsafe {
                match from.dtype {
                    DType::F32 => copy(from.address.slice(to.len()), to),
                    _ => from.read_into(isa, 0, to),
                }
            }
        });
        View::of(to, block[1].len())
    }

    /// Cuts a block of the unfolded image into runs that are consecutive in the image too. `visit`
    /// gets a run's place in the block, and its first pixel and channel unless it is padding.
    #[inline(always)]
    fn runs(
        &self,
        [stops, cols]: [&Range<usize>; 2],
        mut visit: impl FnMut(Range<usize>, Option<(usize, usize)>),
    ) {
        let ConvolutionProblem { image: [height, width], groups, window: [down, across], .. } =
            self.problem;
        // A column of the unfolded image is numbered over `[taps down, taps across, channels]`.
        let row_len = across.size * self.channels;
        // At these stops of a line, a whole row of taps is one run, since none is in the padding:
        // `padding <= stop * stride`, and `stop * stride + size <= width + padding`.
        let joined = if groups == 1 && across.dilation == 1 {
            let ends = (width + across.padding + 1).saturating_sub(across.size);
            across.padding.div_ceil(across.stride)..ends.div_ceil(across.stride)
        } else {
            0..0
        };
        // A row of it is a stop. A *line* is the stops at one height of one image.
        for line in stops.start / self.stops[1]..stops.end.div_ceil(self.stops[1]) {
            let (entry, first_stop) = (line / self.stops[0], line * self.stops[1]);
            // The line's stops that lie in the block, and the joined ones among them.
            let all =
                stops.start.saturating_sub(first_stop)..self.stops[1].min(stops.end - first_stop);
            let start = joined.start.clamp(all.start, all.end);
            let inner = start..joined.end.clamp(start, all.end);
            for tap_row in cols.start / row_len..cols.end.div_ceil(row_len) {
                let y = down.pixel(line % self.stops[0], tap_row, height);
                let first_pixel = y.map(|y| (entry * height + y) * width);
                let mut visit_taps = |taps: Range<usize>, at: Range<usize>| {
                    // The columns of these taps, less those outside the block.
                    let first = tap_row * row_len + taps.start * self.channels;
                    let run =
                        first.max(cols.start)..cols.end.min(first + taps.len() * self.channels);
                    for stop in if run.is_empty() { 0..0 } else { at } {
                        let pixel = first_pixel.zip(across.pixel(stop, taps.start, width));
                        // The block is dense, from its first stop and its first column.
                        let to =
                            (first_stop + stop - stops.start) * cols.len() + run.start - cols.start;
                        visit(
                            to..to + run.len(),
                            pixel.map(|(row, x)| (row + x, run.start - first)),
                        );
                    }
                };
                visit_taps(0..across.size, inner.clone());
                for tap in 0..across.size {
                    visit_taps(tap..tap + 1, all.start..inner.start);
                    visit_taps(tap..tap + 1, inner.end..all.end);
                }
            }
        }
    }
}

/// A first layer's runs are too short to repay a call.
#[inline(always)]
fn copy(from: &[f32], to: &mut [f32]) {
    match (from, to) {
        (&[a], [to]) => *to = a,
        (&[a, b, c], [x, y, z]) => (*x, *y, *z) = (a, b, c),
        (from, to) => to.copy_from_slice(from),
    }
}
