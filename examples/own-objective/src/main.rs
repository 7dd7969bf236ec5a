//! Learns the value that the column `y` stays under nine times in ten, from the column `x`.
//! It takes the trainer's flags: `own-objective --data rows.csv --out run --resume`.

use clap::Parser;
use rushlight::Result;
use rushlight::prelude::*;
use rushlight_train::{
    Ended, Loss, Objective, PassRows, Reader, Start, TrainSettings, Trainable, train_with,
};

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
}

impl Trainable for Mlp {}

/// The pinball loss, which is least at this quantile.
struct Quantile(f64);

impl Objective for Quantile {
    type Data = Vec<[f32; 2]>;
    type Model = Mlp;
    type Batch = Tensor;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Self::Data> {
        reader.rows(&["x", "y"], |row| Ok([row.number("x")?, row.number("y")?]))
    }

    fn model(&self, start: &Start<'_>) -> Result<Mlp> {
        let device = start.device();
        Ok(Mlp { up: Linear::new(1, 32, device)?, down: Linear::new(32, 1, device)? })
    }

    fn collate(&self, data: &Self::Data, pass: &PassRows, device: &Device) -> Result<Tensor> {
        let values: Vec<f32> = pass.rows().flat_map(|row| data[row]).collect();
        Ok(Tensor::from_vec(values, [pass.pieces.len(), 2], device))
    }

    fn loss(&self, model: &Mlp, batch: &Tensor) -> Loss {
        let (x, y) = (batch.narrow(1, 0, 1), batch.narrow(1, 1, 1));
        let miss = y - model.down.forward(&model.up.forward(&x).gelu());
        (&miss * self.0).maximum(&miss * (self.0 - 1.0)).sum().into()
    }
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: TrainSettings,
}

fn main() -> Result<()> {
    let (settings, device) = (Flags::parse().settings, Device::best()?);
    if let Ended::Finished(run) = train_with(Quantile(0.9), None, &settings, &device, |_| {})? {
        let Mlp { up, down } = run.model().expect("it is the objective's model");
        let bound = down.forward(&up.forward(&Tensor::ones([1, 1], DType::F32, &device)).gelu());
        println!("At x = 1, y stays under {}", bound.to_vec::<f32>()?[0]);
    }
    Ok(())
}
