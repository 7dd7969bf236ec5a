use std::sync::Arc;

use rushlight_ir::DType::{F32, I64, U8};
use rushlight_ir::backend::IndexFault;
use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use rushlight_ir::library::{Call, IndexAdd, Library, Role};
use rushlight_ir::plan::{Action, BUFFER_ALIGNMENT, Place};
use rushlight_ir::{Backend, Class, Error, Literal};

use super::{Arena, Expected};
use crate::buffers::address_of;
use crate::device::Cpu;
use crate::isa::Isa;

#[test]
fn index_add_sums_repeated_indices() {
    for width in [1, 100] {
        let (rows, count) = (7, 300);
        let mut arena = Arena::default();
        let target = arena.random(F32, rows * width);
        let values = arena.random(F32, count * width);
        let indices = arena.push(I64, (0..count).map(|i| (i * i % rows) as f64));
        let mut expected = Expected::default();
        for element in 0..rows * width {
            let terms = (0..count).filter(|i| i * i % rows == element / width);
            let sum: f64 = terms.map(|i| arena.get(values, F32, i * width + element % width)).sum();
            expected.set(target, F32, element, arena.get(target, F32, element) + sum);
        }
        let places = [(Role::Target, target), (Role::Indices, indices), (Role::Values, values)];
        let call = Call::dense(Library::IndexAdd(IndexAdd { rows, width, count }), &places);
        expected.check(&arena, &[call.into()], 1e-5);
    }
}

#[test]
fn copy_and_fill_write_exactly_their_range() {
    let bytes = (1 << 20) + 5;
    let mut arena = Arena::default();
    let from = arena.random(U8, 3 * bytes);
    let [first, second] = [1, 2].map(|i| Place { offset: from.offset + i * bytes - 1, ..from });
    let mut expected = arena.clone();
    expected.0.copy_within(from.offset..from.offset + bytes - 1, first.offset);
    expected.0[second.offset..][..bytes].fill(7);
    let actions = [
        Action::Copy { from, to: first, bytes: bytes - 1 },
        Action::Fill { to: second, bytes, byte: 7 },
    ];
    assert!(arena.run(&actions).iter().all(|(result, _)| *result == expected));
}

#[test]
fn a_fault_stays_until_it_is_cleared() {
    let mut arena = Arena::default();
    let place = arena.random(I64, 1);
    let access = Access { rows: Default::default(), cols: Default::default() };
    let check = |index| {
        let kernel = Kernel {
            rows: 1,
            cols: 1,
            rows_per_block: None,
            operands: vec![Operand { dtype: I64, access: access.clone(), alignment: 8 }],
            body: vec![
                (Class::I64, Instr::Const(Literal::Int(index))),
                (Class::I64, Instr::CheckIndex { index: 0, limit: 3 }),
            ],
            stores: vec![Store { kind: StoreKind::Element, operand: 0, value: 1 }],
        };
        Action::Kernel { kernel: Arc::new(kernel), places: vec![place] }
    };
    let cpu = Cpu::new(Isa::best(), 1).unwrap();
    let first = Some(IndexFault { index: 3, limit: 3 });
    let (result, fault) = arena.run_on(&cpu, &[check(3), check(4)]);
    assert_eq!((result.get(place, I64, 0), fault), (0.0, first));
    assert_eq!(arena.run_on(&cpu, &[check(2)]).1, first);
    cpu.clear_fault().unwrap();
    assert_eq!(arena.run_on(&cpu, &[check(2)]).1, None);
}

#[test]
fn too_large_a_buffer_is_refused_and_the_device_stays_usable() {
    let cpu = crate::open().unwrap();
    let kept = cpu.allocate(3).unwrap();
    cpu.upload(&kept, 0, &[1, 2, 3]).unwrap();
    for bytes in [usize::MAX, usize::MAX / 2] {
        let error = cpu.allocate(bytes).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == bytes));
    }
    assert_eq!(cpu.download(&kept, 3).unwrap().wait().unwrap(), (vec![1, 2, 3], None));
    assert!(cpu.upload(&kept, 0, &[0; 4]).is_err());
}

#[test]
fn buffers_are_aligned_and_counted() {
    let cpu = crate::open().unwrap();
    let mut buffers = Vec::from([0, 1, 1 << 20].map(|bytes| cpu.allocate(bytes).unwrap()));
    for buffer in &buffers {
        assert!(address_of(buffer, 0).unwrap().0.addr().is_multiple_of(BUFFER_ALIGNMENT));
    }
    buffers.pop();
    assert_eq!((cpu.memory().live, cpu.memory().peak), (1, 1 + (1 << 20)));
}
