//! `rushlight chat`.

use std::io::{self, IsTerminal};

use clap::Args;
use rushlight::{Error, ErrorKind, Result};
use rushlight_models::{Chat, GenerateSettings, Message, Stop};
use rushlight_train::Sampling;

use crate::flags::{DeviceFlags, ModelFlag, WritingFlags};
use crate::output;
use crate::writer::Unloaded;

const NEW: &str = "/new";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// A system message before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    writing: WritingFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &Flags) -> Result<()> {
    let mut defaults = GenerateSettings::default();
    defaults.max_tokens = Sampling::ANSWER_TOKENS;
    let unloaded = Unloaded::open(&flags.model, &flags.device, true)?;
    let mut writer = unloaded.load(flags.writing.over(defaults), &flags.writing.sampling.stop)?;
    let start = Chat::new(flags.system.iter().map(|text| Message::new("system", text)).collect());
    let (mut chat, is_typed) = (start.clone(), io::stdin().is_terminal());
    if is_typed {
        output::note(format_args!("Each line is a message. {NEW} starts again, and Ctrl-D ends."));
    }
    while let Some(line) = next_line(is_typed)? {
        match line.trim() {
            "" => continue,
            NEW => {
                chat = start.clone();
                continue;
            }
            _ => {}
        }
        let mut asked = chat.clone();
        asked.push(Message::new("user", line));
        let prompt = writer.tokenizer.encode_chat_prompt(&asked)?;
        let (text, generated) = match writer.write(&prompt, None, |piece| output::part(piece)) {
            // Who types can still shorten the message, or start again.
            Err(error) if is_typed && error.kind() == ErrorKind::Invalid => {
                log::warn!("{error}; {NEW} starts again");
                continue;
            }
            written => written?,
        };
        if !output::part("\n")? {
            break;
        }
        writer.warn_if_full(&generated);
        if generated.stop == Stop::MaxTokens {
            log::warn!("the answer was cut off by --max-tokens {}", writer.settings.max_tokens);
        }
        asked.push(Message::new("assistant", text));
        chat = asked;
        // Otherwise each answer would draw the same numbers.
        writer.settings.seed = writer.settings.seed.wrapping_add(1);
    }
    Ok(())
}

fn next_line(is_typed: bool) -> Result<Option<String>> {
    if is_typed {
        output::ask("> ");
    }
    let line = io::stdin().lines().next().transpose();
    line.map_err(|error| Error::new(ErrorKind::Io, format!("cannot read the message: {error}")))
}
