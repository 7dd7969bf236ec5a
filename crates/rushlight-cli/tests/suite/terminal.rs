//! Users' text reaches the terminal as text.

use crate::{Ran, Sandbox, TRAIN};

const HOSTILE: &str = "\x1b]0;title\x07\u{9b}2J";
const SHOWN: &str = r"\u001b]0;title\u0007\u009b2J";

#[track_caller]
fn assert_shown(ran: &Ran) {
    let all = format!("{}{}", ran.stdout, ran.stderr);
    assert!(
        all.contains(SHOWN) && !all.contains(|it: char| it.is_control() && !"\n\r\t".contains(it)),
        "{ran:?}"
    );
}

#[test]
fn escape_sequences_are_shown_in_samples_replies_names_and_messages() {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", "\"\\u001b]0;title\\u0007\\u009b2J\" = 1");
    for command in [
        format!("{TRAIN} --steps 1 --sample {HOSTILE}"),
        format!("generate --model tiny --device cpu --max-tokens 4 --prompt {HOSTILE}"),
        format!("eval --model tiny --device cpu --data {HOSTILE}.txt"),
        format!("{TRAIN} --schedule {HOSTILE}"),
        format!("{TRAIN} --config run.toml"),
    ] {
        assert_shown(&sandbox.run(&command));
    }
}
