//! `rushlight generate`.

use clap::Args;
use rushlight::Result;
use rushlight_models::{Chat, GenerateSettings, Message, Tokenizer};
use serde_json::json;

use crate::flags::{DeviceFlags, ModelFlag, WritingFlags};
use crate::output;
use crate::writer::Unloaded;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// The text to continue, or with --chat the user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Answer the prompt through the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message before the user's
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    writing: WritingFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Flags {
    fn prompt(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        if !self.chat {
            return tokenizer.encode(&self.prompt);
        }
        let system = self.system.iter().map(|text| Message::new("system", text));
        tokenizer.encode_chat_prompt(&Chat::new(
            system.chain([Message::new("user", &self.prompt)]).collect(),
        ))
    }
}

pub fn run(flags: &Flags) -> Result<()> {
    let unloaded = Unloaded::open(&flags.model, &flags.device, flags.chat)?;
    if !flags.chat && unloaded.tokenizer.has_chat_template() {
        output::note("continuing the prompt as plain text; add --chat to have it answered");
    }
    let prompt = flags.prompt(&unloaded.tokenizer)?;
    let writer = unloaded
        .load(flags.writing.over(GenerateSettings::default()), &flags.writing.sampling.stop)?;
    let generated = if flags.json {
        let (text, generated) = writer.write(&prompt, None, |_| Ok(true))?;
        output::result(json!({"text": text, "prompt_tokens": prompt, "tokens": generated.tokens}))?;
        generated
    } else {
        let continued = (!flags.chat).then_some(&*flags.prompt);
        let (_, generated) = writer.write(&prompt, continued, |piece| output::part(piece))?;
        output::result("").map(|()| generated)?
    };
    writer.warn_if_full(&generated);
    Ok(())
}
