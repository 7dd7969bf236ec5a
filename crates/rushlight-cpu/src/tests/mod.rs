//! Hand-built plans, checked against naive code on each instruction set that the machine has.

mod attention;
mod convolution;
mod crew;
mod device;
mod kernel;
mod math;
mod matmul;
mod naive;
mod packed;
mod paged;

use half::{bf16, f16};
use rushlight_ir::backend::{Bindings, IndexFault, Program};
use rushlight_ir::graph::Source;
use rushlight_ir::plan::{Action, Place, Region, Step};
use rushlight_ir::random::{key, uniform};
use rushlight_ir::{Backend, DType, Plan};

use crate::device::Cpu;
use crate::isa::Isa;
use crate::program::CpuProgram;

/// The contents of a plan's only arena.
#[derive(Clone, Default, PartialEq)]
struct Arena(Vec<u8>);

impl Arena {
    /// Appends `values`, at an address that their size divides and twice their size does not.
    fn push(&mut self, dtype: DType, values: impl IntoIterator<Item = f64>) -> Place {
        self.0.resize(self.0.len().next_multiple_of(16) + dtype.size(), 0xff);
        let place = Place { region: Region::Arena(0), offset: self.0.len() };
        values.into_iter().for_each(|value| self.0.extend(encode(dtype, value)));
        place
    }

    /// Appends numbers between -1 and 1 if `dtype` is a float, and otherwise between -100 and 100.
    fn random(&mut self, dtype: DType, len: usize) -> Place {
        let key = key(0, 0, self.0.len() as u64);
        let values = (0..len as u64).map(|index| f64::from(uniform(key, index)) * 2.0 - 1.0);
        let scaled = |x: f64| match dtype {
            DType::Bool => x.max(0.0),
            _ if dtype.is_float() => x,
            _ => x * 100.0,
        };
        self.push(dtype, values.map(scaled))
    }

    fn get(&self, place: Place, dtype: DType, index: usize) -> f64 {
        decode(dtype, &self.0[place.offset + index * dtype.size()..][..dtype.size()])
    }

    /// Runs `actions` on each instruction set, asserting that threads do not change a bit.
    fn run(&self, actions: &[Action]) -> Vec<(Arena, Option<IndexFault>)> {
        let on_any_threads = |isa| {
            let alone = self.run_on(&Cpu::new(isa, 1).unwrap(), actions);
            for threads in [2, 5] {
                let shared = self.run_on(&Cpu::new(isa, threads).unwrap(), actions);
                assert!(alone == shared, "{threads} threads differ on {isa:?}: {actions:?}");
            }
            alone
        };
        Isa::available().into_iter().map(on_any_threads).collect()
    }

    fn run_on(&self, cpu: &Cpu, actions: &[Action]) -> (Arena, Option<IndexFault>) {
        let plan = plan_of(actions, self.0.len());
        let arenas = [cpu.allocate(self.0.len()).unwrap()];
        cpu.upload(&arenas[0], 0, &self.0).unwrap();
        let bindings = Bindings {
            inputs: &[],
            outputs: &[],
            arenas: &arenas,
            host: None,
            scalars: &[],
            peers: None,
        };
        CpuProgram::new(plan, &cpu.shared).unwrap().run(&bindings).unwrap();
        let (bytes, fault) = cpu.download(&arenas[0], self.0.len()).unwrap().wait().unwrap();
        (Arena(bytes), fault)
    }
}

fn plan_of(actions: &[Action], arena_bytes: usize) -> Plan {
    let step = |action: &Action| Step {
        action: action.clone(),
        workspace: None,
        source: Source::caller(),
    };
    Plan { steps: actions.iter().map(step).collect(), arenas: vec![arena_bytes], ..Plan::default() }
}

/// What a run should write.
#[derive(Default)]
struct Expected(Vec<(usize, DType, f64)>);

impl Expected {
    fn set(&mut self, place: Place, dtype: DType, index: usize, value: f64) {
        self.0.push((place.offset + index * dtype.size(), dtype, value));
    }

    /// Asserts that `actions` write these values and change nothing else. A float may be off by
    /// `tolerance` (relative, above 1) and by the rounding to its type.
    fn check(&self, arena: &Arena, actions: &[Action], tolerance: f64) {
        assert!(!self.0.is_empty());
        for (Arena(mut bytes), fault) in arena.run(actions) {
            assert_eq!(fault, None);
            for &(offset, dtype, expected) in &self.0 {
                let range = offset..offset + dtype.size();
                let actual = decode(dtype, &bytes[range.clone()]);
                let allowed = match dtype {
                    DType::F32 => tolerance * expected.abs().max(1.0),
                    DType::BF16 => tolerance + expected.abs() / 256.0,
                    DType::F16 => tolerance + expected.abs() / 2048.0,
                    _ => 0.0,
                };
                let near = expected.is_finite() && (actual - expected).abs() <= allowed;
                assert!(
                    near || actual == expected || actual.is_nan() && expected.is_nan(),
                    "{actual} is not {expected} at byte {offset}: {actions:?}"
                );
                bytes[range.clone()].copy_from_slice(&arena.0[range]);
            }
            assert!(bytes == arena.0, "other memory changed: {actions:?}");
        }
    }
}

fn encode(dtype: DType, value: f64) -> Vec<u8> {
    match dtype {
        DType::F32 => (value as f32).to_le_bytes().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_le_bytes().into(),
        DType::F16 => f16::from_f32(value as f32).to_le_bytes().into(),
        DType::Bool => vec![u8::from(value != 0.0)],
        DType::I32 | DType::U8 => (value as i32).to_le_bytes()[..dtype.size()].into(),
        DType::I64 | DType::U32 => (value as i64).to_le_bytes()[..dtype.size()].into(),
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::F32 => read::<f32>(bytes).into(),
        DType::BF16 => bf16::from_bits(read(bytes)).into(),
        DType::F16 => f16::from_bits(read(bytes)).into(),
        DType::I64 => read::<i64>(bytes) as f64,
        DType::I32 => read::<i32>(bytes).into(),
        DType::U32 => read::<u32>(bytes).into(),
        DType::U8 | DType::Bool => bytes[0].into(),
    }
}
