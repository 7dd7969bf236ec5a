use std::fs;

use rushlight::ErrorKind;
use rushlight::nn::{Mismatch, StateDict};

use super::*;

#[test]
fn state_goes_through_a_file_and_back() {
    on_every_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let (saved, loaded) = (Tracked::new(device)?, Tracked::new(device)?);
        saved.batches.set(u32::MAX.into());
        saved.batches.increment();
        saved.warm.set(true);
        saved.state_dict()?.save(&path)?;

        let bytes = fs::read(&path).unwrap();
        let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(
            file.tensor("layer.weight").unwrap().data(),
            saved.layer.weight().tensor().to_bytes()?
        );
        let state = StateDict::read(&path)?;
        assert!(state.names().eq(["batches", "layer.bias", "layer.weight", "mean", "warm"]));
        assert_ne!(loaded.state_dict()?, state);
        loaded.load_state_dict(&state)?;
        assert_eq!(loaded.state_dict()?, saved.state_dict()?);
        assert!(loaded.batches.get() == 1 << 32 && loaded.warm.get());
        Ok(())
    });
}

#[test]
fn strict_loading_lists_every_misfit_and_lenient_loading_takes_the_rest() -> Result<()> {
    let device = testing::oracle();
    let model = Tracked::new(&device)?;
    let before = model.state_dict()?;
    let mut state = before.clone().rename(|name| Some(name.replace("warm", "cache")))?;
    state.insert("layer.bias", &floats(&[1.0, 2.0, 3.0], [3], &device).to(DType::BF16))?;
    state.insert("layer.weight", &Tensor::zeros([2, 3], DType::F32, &device))?;
    state.insert("batches", &floats(&[1.0], [], &device))?;
    let misfits = [
        "`layer.weight` has shape [2, 3] where [3, 2] is needed",
        "`batches` is f32 where i64 is needed",
        "`warm` is missing",
        "`cache` is unexpected",
    ];
    assert_error(model.load_state_dict(&state), &misfits);
    assert_eq!(model.state_dict()?, before);

    let mismatches = model.load_state_dict_lenient(&state)?;
    assert_eq!(mismatches.iter().map(Mismatch::to_string).collect::<Vec<_>>(), misfits);
    assert_eq!(model.layer.bias().unwrap().tensor().to_vec::<f32>()?, [1.0, 2.0, 3.0]);
    assert_error(state.rename(|_| Some("one".to_owned())), &["`one`"]);
    Ok(())
}

#[test]
fn a_tied_weight_is_stored_once_and_loads_under_any_of_its_paths() -> Result<()> {
    let device = testing::oracle();
    let weight = parameter(&[0.0], [1], &device);
    let model = [weight.clone(), weight.clone()];
    assert!(model.state_dict()?.names().eq(["0"]));

    let mut state = StateDict::new();
    state.insert("1", &floats(&[5.0], [1], &device))?;
    model.load_state_dict(&state)?;
    state.insert("0", &floats(&[6.0], [1], &device))?;
    assert_error(model.load_state_dict(&state), &["`0` and `1` are tied"]);
    assert_values(&weight.tensor(), &[5.0]);
    state.insert("1", &floats(&[6.0], [1], &device))?;
    model.load_state_dict(&state)?;
    assert_values(&weight.tensor(), &[6.0]);
    Ok(())
}

#[test]
fn loading_reaches_the_copy_that_autocast_reads() {
    on_every_device(|device| {
        let (layer, other) = (Linear::new(8, 8, device)?, Linear::new(8, 8, device)?);
        let input = Tensor::ones([1, 8], DType::F32, device);
        let output = |layer: &Linear| autocast(DType::BF16, || layer.forward(&input)).to_bytes();
        assert_ne!(output(&layer)?, output(&other)?);
        layer.load_state_dict(&other.state_dict()?)?;
        assert_eq!(output(&layer)?, output(&other)?);
        Ok(())
    });
}

#[test]
fn replacing_a_buffer_checks_shape_dtype_and_device() -> Result<()> {
    let device = testing::oracle();
    let buffer = Buffer::new(&floats(&[1.0], [1], &device))?;
    assert_error(buffer.replace(&floats(&[2.0], [1, 1], &device)), &["[1]", "[1, 1]"]);
    assert_error(buffer.replace(&Tensor::arange(1, &device)), &["f32", "i64"]);
    assert_error(buffer.replace(&floats(&[2.0], [1], &testing::oracle())), &["another device"]);
    assert_values(&buffer.tensor(), &[1.0]);
    buffer.replace(&floats(&[2.0], [1], &device))?;
    assert_values(&buffer.tensor(), &[2.0]);
    Ok(())
}

#[test]
fn sizes_in_a_header_are_checked_against_the_file() {
    let with_header = |dtype: &str, count: u64, bytes: u64| {
        let header = format!(
            r#"{{"x":{{"dtype":"{dtype}","shape":[{count}],"data_offsets":[0,{bytes}]}}}}"#
        );
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat()
    };
    let cases = [
        (vec![], "too short"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08archive".to_vec(), "`torch.save`"),
        ([with_header("F32", 2, 8), b"\n".to_vec()].concat(), "claims 8 bytes of data and holds 9"),
        (u64::MAX.to_le_bytes().to_vec(), "claims a header of 18446744073709551615 bytes"),
        (with_header("F32", 1 << 40, 1 << 42), "claims 4398046511104 bytes of data and holds 8"),
        (with_header("F32", 1 << 40, 8), "header is invalid"),
        (with_header("F32", u64::MAX, 8), "header is invalid"),
        (with_header("F64", 1, 8), "unsupported dtype F64"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.safetensors");
    assert_eq!(StateDict::read(&path).unwrap_err().kind(), ErrorKind::Io);
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        assert_error(StateDict::read(&path), &["bad.safetensors", cause]);
    }
}
