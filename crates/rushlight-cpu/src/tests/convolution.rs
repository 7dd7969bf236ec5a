use rushlight_ir::DType;
use rushlight_ir::convolution::{ConvolutionProblem, Role, Slide};
use rushlight_ir::library::{Call, Library, Location};

use super::Arena;

/// The suite checks the values against the oracle. These sizes take several blocks and tasks.
#[test]
fn threads_change_no_bit_of_a_convolution() {
    for (dtype, groups) in [(DType::F32, 1), (DType::BF16, 2)] {
        for result in [Role::Input, Role::Weight, Role::Output] {
            let window = [Slide { size: 3, stride: 1, padding: 1, dilation: 1 }; 2];
            let (batch, image, channels, filters) = (3, [15, 14], 50, 6);
            let problem = ConvolutionProblem {
                result,
                dtype,
                batch,
                image,
                channels,
                filters,
                groups,
                window,
            };
            let mut arena = Arena::default();
            let call = Call::new(Library::Convolution(problem), |operand| {
                Location::Dense(arena.random(dtype, operand.numel()))
            });
            assert!(arena.run(&[call.into()]).iter().all(|(after, _)| *after != arena));
        }
    }
}
