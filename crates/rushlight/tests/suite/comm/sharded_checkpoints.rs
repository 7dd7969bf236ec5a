//! Checkpoints of which each rank writes a share.

use std::fs;
use std::path::Path;

use rushlight::Result;
use rushlight::checkpoint::{Checkpoints, json};
use rushlight::comm::Communicator;
use rushlight::nn::StateDict;
use rushlight::prelude::*;

use super::sharded_weights::Network;
use super::{cpus, on_devices, on_ranks, options};
use crate::support::{assert_error, file_names};

fn open(folder: &Path, comm: &Communicator) -> Result<(Network, Checkpoints)> {
    let (ranks, device) = ((comm.size() > 1).then_some(comm.sharding()), comm.device());
    let alone = Checkpoints::new(folder, device)?;
    let checkpoints = match ranks {
        Some(ranks) => alone.among(ranks)?,
        None => alone,
    };
    Ok((Network::new(ranks, device)?, checkpoints))
}

/// Saves each of `steps`, whose weights are the first ones plus its number. Those of the one before are attached.
fn save(folder: &Path, size: usize, steps: &[usize]) {
    on_ranks(size, |comm| {
        let (model, mut checkpoints) = open(folder, comm)?;
        let first = model.state_dict()?;
        checkpoints.resume(&[("model", &model)])?;
        for &step in steps {
            model.load_state_dict(&raised(&first, step - 1)?)?;
            checkpoints
                .attach(model.store_shares(folder)?.rename(|it| Some(format!("earlier.{it}")))?);
            model.load_state_dict(&raised(&first, step)?)?;
            checkpoints.save(step, &[("model", &model)], json!(comm.rank()))?;
        }
        checkpoints.wait()
    });
}

fn raised(state: &StateDict, by: usize) -> Result<StateDict> {
    let (device, mut raised) = (Device::cpu()?, StateDict::new());
    for name in state.names() {
        raised.insert(name, &(state.get(name, &device).unwrap() + by as f64))?;
    }
    Ok(raised)
}

/// Checks that so many ranks resume at `step`, and returns their positions.
fn resume(folder: &Path, size: usize, step: usize) -> Vec<u64> {
    on_ranks(size, |comm| {
        let (model, mut checkpoints) = open(folder, comm)?;
        let first = model.state_dict()?;
        let resumed = checkpoints.resume(&[("model", &model)])?.unwrap();
        assert_eq!((resumed.step(), model.state_dict()?), (step, raised(&first, step)?));
        let earlier =
            resumed.attached().clone().rename(|it| Some(it["earlier.".len()..].into()))?;
        assert_eq!(earlier.get("table.weight", comm.device()).unwrap().numel() < 33, size > 1);
        model.load_state_dict(&earlier)?;
        assert_eq!(model.state_dict()?, raised(&first, step - 1)?);
        Ok(resumed.position().as_u64().unwrap())
    })
}

fn flip_last_bit(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn any_number_of_ranks_resumes_what_any_number_saved() {
    for (savers, resumers) in [(3, [1, 2, 3, 4]), (1, [1, 2, 3, 4])] {
        let folder = tempfile::tempdir().unwrap();
        save(folder.path(), savers, &[1]);
        for size in resumers {
            let own = (0..size as u64).map(|rank| if size == savers { rank } else { 0 });
            assert_eq!(resume(folder.path(), size, 1), Vec::from_iter(own));
        }
    }
}

#[test]
fn shares_count_only_once_all_are_whole_and_go_with_their_checkpoint() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    save(folder, 3, &[1, 2, 3]);
    let kept = ["2.safetensors", "2.shares-0", "3.safetensors", "3.shares-0"];
    assert_eq!(file_names(folder), kept.map(|name| format!("step-0000000{name}")));
    // As a kill leaves it before rank 0 has seen all shares.
    fs::remove_file(folder.join("step-00000003.safetensors")).unwrap();
    resume(folder, 2, 2);
    // The shares that count stay until those of the same step's next save do.
    save(folder, 2, &[2]);
    assert_eq!(file_names(folder), ["step-00000002.safetensors", "step-00000002.shares-1"]);
    resume(folder, 3, 2);
}

#[test]
fn all_ranks_pass_over_a_checkpoint_with_a_share_that_one_finds_damaged() {
    let remove = |file: &Path| fs::remove_file(file).unwrap();
    let swap = |file: &Path| _ = fs::copy(file.with_file_name("rank-0.safetensors"), file).unwrap();
    for damage in [&flip_last_bit as &dyn Fn(&Path), &remove, &swap] {
        let folder = tempfile::tempdir().unwrap();
        save(folder.path(), 2, &[1, 2]);
        damage(&folder.path().join("step-00000002.shares-0/rank-1.safetensors"));
        resume(folder.path(), 2, 1);
        assert_eq!(
            file_names(folder.path())[2..],
            ["step-00000002.safetensors.damaged", "step-00000002.shares-0.damaged"]
        );
    }
}

#[test]
fn ranks_without_a_folder_in_common_are_refused_at_once() {
    on_devices(&cpus(2), options(), |comm| {
        let own = tempfile::tempdir().unwrap();
        assert_error(open(own.path(), &comm).map(drop), &["rank 1 does not see", "in common"]);
    });
}

#[test]
fn a_checkpoint_that_was_renamed_keeps_its_shares() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let [file, aside] = ["step-00000001.safetensors", "kept"].map(|name| folder.join(name));
    save(folder, 2, &[1]);
    fs::rename(&file, &aside).unwrap();
    save(folder, 2, &[2, 3, 4]);
    (3..=4).for_each(|step| {
        fs::remove_file(folder.join(format!("step-{step:08}.safetensors"))).unwrap()
    });
    fs::rename(&aside, &file).unwrap();
    resume(folder, 3, 1);
}

#[test]
fn every_rank_names_the_share_that_one_finds_damaged() {
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), 2, &[1]);
    flip_last_bit(&folder.path().join("step-00000001.shares-0/rank-1.safetensors"));
    on_ranks(2, |comm| {
        let (model, mut checkpoints) = open(folder.path(), comm)?;
        let resumed = checkpoints.resume(&[("model", &model)]);
        assert_error(resumed.map(drop), &["rank-1.safetensors", "its checksum"]);
        Ok(())
    });
}

#[test]
fn a_whole_parameter_may_start_as_part_of_a_sharded_one() {
    on_ranks(2, |comm| {
        let device = comm.device();
        let table = rushlight::sharded(Some(comm.sharding()), || {
            Parameter::new(&Tensor::randn([40, 8], device))
        })?;
        let row = Parameter::new(&table.tensor().detach().narrow(0, 39, 1))?;
        let both = vec![table, row];
        comm.broadcast_state(&both, 0)?;
        assert_eq!(both[1].tensor().to_vec::<f32>()?, both[0].tensor().to_vec::<f32>()?[39 * 8..]);
        Ok(())
    });
}
