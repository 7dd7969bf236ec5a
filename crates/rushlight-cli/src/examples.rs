//! What `--help` ends with.

pub const ALL: &str = "\
Examples:
  rushlight train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out run --lora 8
  rushlight generate --model run/model --chat --prompt Hello
  rushlight train --help";

pub const TRAIN: &str = "\
Examples:
  rushlight train --model distilbert/distilgpt2 --data book.txt --out run --steps 500
  rushlight train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --dry-run
  rushlight train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out run --lora 8
  rushlight train --model HuggingFaceTB/SmolLM2-135M-Instruct --data problems.jsonl --out run --grader number
  rushlight train --model HuggingFaceTB/SmolLM2-135M-Instruct --data hf:openai/gsm8k --subset main --out run
  rushlight train --model sentence-transformers/all-MiniLM-L6-v2 --data tickets.csv --out run
  rushlight train --model answerdotai/ModernBERT-base --data entities.conll --out run --patience 3
  rushlight train --model microsoft/resnet-50 --data photos --out run
  rushlight train --out run --resume";

pub const EVAL: &str = "\
Examples:
  rushlight eval --model run/model --data test.csv --json
  rushlight eval --model run/model --data problems.jsonl --grader number";

pub const GENERATE: &str = "\
Examples:
  rushlight generate --model run/model --prompt Once --max-tokens 200
  rushlight generate --model run/model --chat --prompt Hello --temperature 0";

pub const CHAT: &str = "\
Examples:
  rushlight chat --model run/model";

pub const PREDICT: &str = "\
Examples:
  rushlight predict --model run/model --data new.csv > labels.jsonl
  rushlight predict --model run/model --data prompts.jsonl --max-tokens 200 > answers.jsonl
  rushlight predict --model microsoft/resnet-50 --data photos --top-k 5";

pub const EXPORT: &str = "\
Examples:
  rushlight export --model run --out tuned/model.gguf --quant q4_k_m
  rushlight export --model run/adapter --out merged";

pub const REPORT: &str = "\
Examples:
  rushlight report run-a run-b";

pub const BENCH: &str = "\
Examples:
  rushlight bench train --model gpt2 --batch 32 --seq 1024 --json";

pub const COMPLETIONS: &str = "\
Examples:
  rushlight completions bash > ~/.local/share/bash-completion/completions/rushlight
  rushlight completions fish > ~/.config/fish/completions/rushlight.fish";

#[cfg(test)]
mod tests {
    use clap::Parser;
    use clap::error::ErrorKind;

    use super::*;

    #[test]
    fn every_example_is_a_valid_command() {
        let all = [ALL, TRAIN, EVAL, GENERATE, CHAT, PREDICT, EXPORT, REPORT, BENCH, COMPLETIONS];
        for line in all.into_iter().flat_map(|text| text.lines().skip(1)) {
            let words = line.split_whitespace().take_while(|&word| word != ">");
            let error = crate::Cli::try_parse_from(words).err();
            assert!(error.is_none_or(|error| error.kind() == ErrorKind::DisplayHelp), "{line}");
        }
    }
}
