//! Each op of `benchmarks/agreement/op_cases*.py`, by its name there.

use rushlight::CrossEntropyOptions;
use rushlight::Interpolation::{Cubic, CubicAligned, Linear, LinearAligned, Nearest};
use rushlight::nn::{Gru, Lstm, MultiheadAttention, RnnOptions};
use rushlight::prelude::*;

use crate::case::Case;

pub fn run(op: &str, c: &mut Case) -> Vec<Tensor> {
    let x = c.x();
    match op {
        "max_with_index" => <[_; 2]>::from(x.max_with_index(c.dim(), c.get())).into(),
        "sort" => <[_; 2]>::from(x.sort(c.dim(), c.get())).into(),
        "topk" => <[_; 2]>::from(x.topk(c.get(), c.dim(), c.get())).into(),
        "split" => x.split(&c.sizes(), c.dim()),
        "chunk" => x.chunk(c.size(), c.dim()),
        "unbind" => x.unbind(c.dim()),
        "lstm" | "gru" => recurrent(op, &x, c),
        _ => vec![one_result(op, &x, c)],
    }
}

/// Matches `op` to the method of that name, for each listed group of arguments.
macro_rules! methods {
    ($op:ident, $x:ident, $([$($name:ident)+] $arguments:tt)+) => {
        match $op {
            $($(stringify!($name) => return $x.$name $arguments,)+)+
            _ => {}
        }
    };
}

fn one_result(op: &str, x: &Tensor, c: &mut Case) -> Tensor {
    methods! { op, x,
        [abs exp log sqrt rsqrt tanh erf sin cos tan floor ceil trunc round sign square] ()
        [sigmoid gelu gelu_tanh relu relu6 silu mish softplus log_sigmoid hardsigmoid hardswish] ()
        [log1p expm1 log2 reciprocal sum mean max min var std norm prod any all diagonal] ()
        [leaky_relu elu] (c.number())
        [eq ne lt le gt ge maximum minimum pow remainder floor_divide] (c.x())
        [sum_dim mean_dim max_dim min_dim norm_dim logsumexp any_dim all_dim] (c.dim(), c.get())
        [argmax argmin prod_dim] (c.dim(), c.get())
        [var_dim std_dim] (c.dim(), c.get(), c.get())
        [softmax log_softmax cumsum cumprod flip glu] (c.dim())
        [tril triu one_hot] (c.get())
        [roll repeat_interleave] (c.get(), c.dim())
        [transpose flatten] (c.dim(), c.dim())
        [repeat reshape] (c.sizes())
        [matmul embedding cross_entropy] (&c.x())
        [gather index_select] (c.dim(), &c.x())
        [scatter scatter_add index_add] (c.dim(), &c.x(), &c.x())
        [mse_loss l1_loss kl_div nll_loss] (&c.x(), reduction(c))
        [binary_cross_entropy binary_cross_entropy_with_logits] (&c.x(), reduction(c))
        [huber_loss] (&c.x(), c.number(), reduction(c))
        [clamp] (c.number(), c.number())
        [select] (c.x(), c.x())
        [lerp] (&c.x(), c.x())
        [masked_fill] (&c.x(), c.number())
        [normalize] (c.dim(), c.number())
        [narrow] (c.dim(), c.get(), c.get())
        [slice_scatter] (&c.x(), c.dim(), c.get())
        [slice_step] (c.dim(), c.dim()..c.dim(), c.get())
        [searchsorted] (&c.x(), c.get())
        [linear] (&c.x(), Some(&c.x()))
        [layer_norm] (Some(&c.x()), Some(&c.x()), 1e-5)
        [rms_norm] (Some(&c.x()), 1e-5)
        [conv1d conv2d conv_transpose1d conv_transpose2d] (&c.x(), Some(&c.x()), &convolution(c))
        [max_pool1d max_pool2d avg_pool1d avg_pool2d] (&pooling(c))
        [adaptive_avg_pool1d adaptive_avg_pool2d] (c.size())
        [adaptive_max_pool1d adaptive_max_pool2d] (c.size())
        [interpolate] (c.sizes(), [Nearest, Linear, LinearAligned, Cubic, CubicAligned][c.size()])
        [group_norm] (c.get(), Some(&c.x()), Some(&c.x()), 1e-5)
    }
    match op {
        "neg" => -x,
        "add" => x + c.x(),
        "sub" => x - c.x(),
        "mul" => x * c.x(),
        "div" => x / c.x(),
        "cat" => Tensor::cat(&[x, &c.x()], c.dim()),
        "stack" => Tensor::stack(&[x, &c.x()], c.dim()),
        "masked_select" => x.masked_select(&c.x()).expect("the mask can be read"),
        "linspace" => x * Tensor::linspace(c.number(), c.number(), x.size(0), x.device()),
        "eye" => x + Tensor::eye(x.size(0), x.dtype(), x.device()),
        "einsum" => {
            let others = Vec::from_iter((1..c.get()).map(|_: usize| c.x()));
            Tensor::einsum(&c.get::<String>(), &[vec![x.clone()], others].concat())
        }
        "pad" => {
            let modes =
                [Padding::Constant(1.5), Padding::Reflect, Padding::Replicate, Padding::Circular];
            x.pad(&c.get::<Vec<_>>(), modes[c.size()])
        }
        "cross_entropy_with" => {
            let (target, weight) = (c.x(), c.x().detach());
            let options = CrossEntropyOptions::new().weight(&weight).label_smoothing(c.get());
            x.cross_entropy_with(&target, &options.reduction(reduction(c)))
        }
        "batch_norm" => c.load(BatchNorm::new(x.size(1), x.device())).forward(x),
        "batch_norm_eval" => {
            let momentum = c.number();
            let layer = c.load(BatchNorm::new(x.size(1), x.device())).momentum(momentum);
            layer.forward(x);
            layer.eval();
            layer.forward(x)
        }
        "uneven_conv2d" => x.conv2d(&c.x(), None, &uneven_convolution(c)),
        "uneven_conv_transpose2d" => {
            x.conv_transpose2d(&c.x(), None, &uneven_convolution(c).output_padding(c.per_axis()))
        }
        "uneven_max_pool2d" => x.max_pool2d(&uneven_pooling(c).dilation(c.per_axis())),
        "uneven_avg_pool2d" => x.avg_pool2d(&uneven_pooling(c).count_include_pad(c.get())),
        "second_derivative" => {
            let x = x.requiring_grad();
            let features = x.conv2d(&c.x(), None, &ConvOptions::new());
            let features = c.load(BatchNorm::new(features.size(1), x.device())).forward(&features);
            let pooled = features.silu().max_pool2d(&PoolOptions::new(2));
            let [slope] = pooled.flatten(1, -1).logsumexp(1, false).sum().grad([&x]);
            slope
        }
        "attention" => x.attention(&c.x(), &c.x(), &AttentionOptions::new().causal(c.get())),
        "multihead_attention" => {
            let (memory, mask) = (if c.get() { c.x() } else { x.clone() }, c.x());
            let layer = MultiheadAttention::cross(x.size(2), memory.size(2), c.get(), &c.device);
            c.load(layer).forward(x, &memory, &memory, &AttentionOptions::new().mask(&mask))
        }
        _ => panic!("there is no op {op}"),
    }
}

fn reduction(c: &mut Case) -> Reduction {
    [Reduction::Mean, Reduction::Sum, Reduction::None][c.size()]
}

fn convolution(c: &mut Case) -> ConvOptions {
    ConvOptions::new().stride(c.size()).padding(c.size()).dilation(c.size()).groups(c.size())
}

fn pooling(c: &mut Case) -> PoolOptions {
    PoolOptions::new(c.size()).stride(c.size()).padding(c.size()).ceil_mode(c.get())
}

fn uneven_convolution(c: &mut Case) -> ConvOptions {
    ConvOptions::new().stride(c.per_axis()).padding(c.per_axis()).dilation(c.per_axis())
}

fn uneven_pooling(c: &mut Case) -> PoolOptions {
    PoolOptions::new(c.per_axis()).stride(c.per_axis()).padding(c.per_axis()).ceil_mode(c.get())
}

fn recurrent(op: &str, x: &Tensor, c: &mut Case) -> Vec<Tensor> {
    let options = RnnOptions::new().layers(c.get()).bidirectional(c.get());
    let (lengths, hidden) = (c.x(), c.x());
    let (inputs, width) = (x.size(2), hidden.size(2));
    if op == "gru" {
        let gru = c.load(Gru::new(inputs, width, options, x.device()));
        return <[_; 2]>::from(gru.forward(x, Some(&hidden), Some(&lengths))).into();
    }
    let state = [hidden, c.x()];
    let lstm = c.load(Lstm::new(inputs, width, options, x.device()));
    let (output, [hidden, cell]) = lstm.forward(x, Some(&state), Some(&lengths));
    vec![output, hidden, cell]
}
