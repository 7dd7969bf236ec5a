//! Distillation: at each scored token, the model is to predict what its teacher does.

use std::path::Path;

use rushlight::nn::Module;
use rushlight::{Device, Error, Result};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, ModelKind, Savings, Tokenizer, Tokens};
use serde_json::json;

use super::guided::Guided;
use super::{Language, LanguageRows};
use crate::errors::invalid;
use crate::measures::DIVERGENCE;
use crate::{
    Content, Defaults, Evaluation, Examples, Loss, Measure, Objective, PassRows, Reader, Start,
};

/// The task `distill`: KL(teacher ‖ student) at the tokens that [`Language`] scores.
pub(crate) struct Distill {
    files: ModelFiles,
    config: ModelConfig,
}

impl Distill {
    /// Opens `teacher` as the `student`'s files were opened. It reads no weights.
    pub fn open(teacher: &Path, four_bits: bool, student: &ModelFiles) -> Result<Self> {
        let files = student.open_other(teacher).map_err(of_teacher)?;
        let config = ModelConfig::load(&files).map_err(of_teacher)?.four_bits(four_bits);
        if config.kind() != ModelKind::CausalLm {
            let (name, kind) = (teacher.display(), config.kind());
            return Err(invalid(format_args!(
                "the teacher {name} is {kind}, not a language model"
            )));
        }
        Ok(Self { files, config })
    }

    fn check_tokens(&self, own: &Tokenizer) -> Result<()> {
        let tokenizer = Tokenizer::load(&self.files).map_err(of_teacher)?;
        let Some((id, tokens)) = tokenizer.first_difference(own) else { return Ok(()) };
        let [taught, own] = tokens.map(|it| it.map_or("no token".into(), |it| format!("{it:?}")));
        Err(invalid(format_args!(
            "the teacher {} has other tokens than the model: the id {id} is {taught} to it, and {own} to the model; choose a teacher with the same tokenizer",
            self.files.name().display()
        )))
    }

    fn check_rows(&self, rows: &LanguageRows, path: &Path) -> Result<()> {
        let (teacher, context) = (self.files.name().display(), self.config.context_length());
        for row in 0..rows.count() {
            if let Some(need) = rows.needs(row).iter().find(|need| need.tokens > context) {
                return Err(invalid(format_args!(
                    "{} has a row of {} tokens, but the teacher {teacher} reads at most {context}; add --seq {context} to cut the rows",
                    path.display(),
                    need.tokens
                )));
            }
            if let Content::Tokens(tokens) = rows.content(row) {
                let largest = Vec::from_iter(tokens.iter().map(|&(id, _)| id).max());
                self.config.check_tokens(&largest).map_err(of_teacher)?;
            }
        }
        Ok(())
    }
}

fn of_teacher(error: Error) -> Error {
    Error::new(error.kind(), format!("--teacher: {error}"))
}

impl Objective for Distill {
    type Data = LanguageRows;
    type Model = Guided<CausalLm>;
    type Batch = Tokens;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<LanguageRows> {
        self.check_tokens(reader.tokenizer()?)?;
        let rows = Language.read(reader)?;
        self.check_rows(&rows, reader.path())?;
        Ok(rows)
    }

    fn model(&self, start: &Start<'_>) -> Result<Guided<CausalLm>> {
        let model: CausalLm = start.pretrained()?;
        // The teacher has no backward pass, and saves memory in the student's other ways.
        let (own, mut savings) = (model.config().chosen_savings(), Savings::default());
        (savings.tile_elements, savings.offloaded_share) = (own.tile_elements, own.offloaded_share);
        let config = self.config.clone().weights_dtype(start.dtype).savings(savings);
        let teacher = if start.device.is_stand_in() {
            CausalLm::new(&config, start.device)?
        } else {
            CausalLm::load(&config, &self.files, start.device).map_err(of_teacher)?
        };
        teacher.eval();
        teacher.named_parameters()?.iter().for_each(|(_, frozen)| frozen.set_trainable(false));
        let about =
            json!({"config": config.describe(), "weights_checksum": teacher.loaded_checksum()});
        Ok(Guided { model, guide: teacher, description: json!({"teacher": about}) })
    }

    fn collate(&self, data: &LanguageRows, pass: &PassRows, device: &Device) -> Result<Tokens> {
        Language.collate(data, pass, device)
    }

    fn loss(&self, student: &Guided<CausalLm>, tokens: &Tokens) -> Loss {
        student.model.token_divergences(&student.guide, tokens).sum().into()
    }

    fn measure(
        &self,
        _: &LanguageRows,
        _: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        evaluation.measures.push(Measure::error(DIVERGENCE, evaluation.loss));
        Ok(())
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        Language.defaults(config)
    }
}
