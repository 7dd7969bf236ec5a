//! The definitions of convolution and pooling.

use super::array::Array;
use crate::convolution::{Pooling, Role, Window};

/// Each stop in order, with the number of each of its taps that lies in the image and that pixel's.
fn reach(window: &Window, image: &[usize], stops: &[usize]) -> Vec<Vec<(usize, usize)>> {
    let [down, across] = *window;
    let taps_of = |stop: usize| {
        let (entry, row, col) =
            (stop / stops[2] / stops[1], stop / stops[2] % stops[1], stop % stops[2]);
        let inside = |tap: usize| {
            let y = down.pixel(row, tap / across.size, image[1])?;
            let x = across.pixel(col, tap % across.size, image[2])?;
            Some((tap, (entry * image[1] + y) * image[2] + x))
        };
        (0..down.size * across.size).filter_map(inside).collect()
    };
    (0..stops[..3].iter().product()).map(taps_of).collect()
}

pub(super) fn convolve(result: Role, window: &Window, shape: &[usize], args: &[&Array]) -> Array {
    let [input, weight, output] = result.arrange(shape, [&args[0].shape, &args[1].shape]);
    let (filters, taps, depth) = (weight[0], weight[1] * weight[2], weight[3]);
    let filters_per_group = filters / (input[3] / depth);
    let [first, second] = result.others().map(|role| role as usize);
    let mut sums = vec![0.0; shape.iter().product()];
    for (stop, reached) in reach(window, input, output).into_iter().enumerate() {
        for (tap, pixel) in reached {
            for (filter, channel) in (0..filters * depth).map(|at| (at / depth, at % depth)) {
                let at = [
                    pixel * input[3] + filter / filters_per_group * depth + channel,
                    (filter * taps + tap) * depth + channel,
                    stop * filters + filter,
                ];
                sums[at[result as usize]] +=
                    args[0].floats()[at[first]] * args[1].floats()[at[second]];
            }
        }
    }
    Array::new(shape, sums)
}

pub(super) fn pool(kind: Pooling, window: &Window, shape: &[usize], args: &[&Array]) -> Vec<Array> {
    let (values, channels) = (args[0].floats(), shape[3]);
    let reach = match kind {
        Pooling::Spread => reach(window, shape, &args[0].shape),
        _ => reach(window, &args[0].shape, shape),
    };
    let mut results = vec![0.0; shape.iter().product()];
    let mut greatest_taps = Vec::new();
    for at in 0..reach.len() * channels {
        let taps = (reach[at / channels].iter())
            .map(|&(tap, pixel)| (tap as i64, pixel * channels + at % channels))
            .filter(|&(tap, _)| args.get(1).is_none_or(|chosen| chosen.ints()[at] == tap));
        match kind {
            Pooling::Sum => results[at] = taps.map(|(_, element)| values[element]).sum(),
            Pooling::Spread => taps.for_each(|(_, element)| results[element] += values[at]),
            Pooling::Max => {
                let keeps = |best: f64, next: f64| best.is_nan() || best >= next;
                let (tap, value) = (taps.map(|(tap, element)| (tap, values[element])))
                    .reduce(|best, next| if keeps(best.1, next.1) { best } else { next })
                    .unwrap_or((0, f64::NEG_INFINITY));
                results[at] = value;
                greatest_taps.push(tap);
            }
        }
    }
    match kind {
        Pooling::Max => vec![Array::new(shape, results), Array::new(shape, greatest_taps)],
        Pooling::Sum | Pooling::Spread => vec![Array::new(shape, results)],
    }
}
