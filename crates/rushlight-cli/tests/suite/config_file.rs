use crate::{Ran, Sandbox, TRAIN};

const CONFIG: &str = "\u{feff}# A run.\r
model = 'tiny'\r
data = \"data.txt\"
out = 'run'
device = 'cpu'
batch = 2
steps = 1_000
lr = 1e-2
weight_decay = 0
val-fraction = 0.25
no-shuffle = true
resume = false
version = 1
";

#[test]
fn a_file_stands_for_its_flags_and_the_command_line_overrides_it() {
    let (from_file, typed) = (Sandbox::new(), Sandbox::new());
    from_file.write("run.toml", CONFIG);
    from_file.run("train --epochs 1 --config run.toml --batch 3").succeeds();
    let flags = "--batch 3 --lr 0.01 --weight-decay 0 --val-fraction 0.25 --no-shuffle";
    typed.run(&TRAIN.replace("--batch 2", flags)).succeeds();
    assert!(from_file.result() == typed.result());
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let sandbox = Sandbox::new();
    let refused = |phrases: &[&str]| {
        let ran = sandbox.run(&format!("{TRAIN} --config run.toml"));
        assert_eq!(ran.status, Some(2), "{ran:?}");
        assert!(phrases.iter().all(|phrase| ran.stderr.contains(phrase)), "{ran:?}");
    };
    refused(&["cannot read run.toml"]);
    for (line, phrase) in [
        ("batch_size = 2", "did you mean batch?"),
        ("[train]", "outside any [table]"),
        ("config = 'other.toml'", "unknown key"),
        ("version = 2", "a newer Rushlight"),
        ("lr = -1", "from 0 up"),
        ("lr = [1]", "must be a number"),
        ("schedule = 'step'", "cosine"),
        ("resume = 'yes'", "true or false"),
        ("epochs = 2", "cannot be used with"),
        ("steps = 2", "duplicate key"),
        ("sample = The", "quoted"),
    ] {
        sandbox.write("run.toml", format!("steps = 1\n{line}\n"));
        refused(&["run.toml, line 2", phrase]);
    }
}

#[test]
#[cfg(unix)]
fn a_tilde_is_the_home_folder_in_a_file_and_after_an_equals_sign() {
    let (home, sandbox) = (Sandbox::new(), Sandbox::new());
    let run = |arguments| Ran::from(sandbox.command(arguments).env("HOME", home.path("")));
    std::fs::rename(home.path("data.txt"), home.path("book.txt")).unwrap();
    home.write("run.toml", "model = '~/tiny'\ndata = '~/book.txt'\nout = '~/run'\nsample = '~/'");
    let ran = run("train --config=~/run.toml --steps 1 --device cpu").succeeds();
    assert!(ran.stdout.contains("Sample:\n~/"), "{ran:?}");
    run("eval --model=~/run/model --data=~/book.txt --device cpu").succeeds();
    assert!(home.path("run/model").exists() && !sandbox.path("~").exists());
}

#[test]
fn lists_and_utf_16_are_read_as_their_flags() {
    let table = format!("text,a,b\n{}", "the quick brown fox,1,2\n".repeat(9));
    let command = TRAIN.replace("data.txt", "t.csv") + " --steps 2 --lora 2 --no-sample";
    let typed = Sandbox::new();
    typed.write("t.csv", &table);
    typed.run(&format!("{command} --ignore a,b")).succeeds();
    for targets in ["[]", "'all-linear'", "['c_attn', 'c_proj', 'c_fc']"] {
        let sandbox = Sandbox::new();
        sandbox.write("t.csv", &table);
        let text = format!("\u{feff}ignore = [\"a\", \"b\"]\r\nlora-targets = {targets}\r\n");
        sandbox.write("run.toml", Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)));
        sandbox.run(&format!("{command} --config run.toml")).succeeds();
        assert!(sandbox.result() == typed.result(), "{targets}");
        assert!(sandbox.read("run/run.json").windows(3).any(|it| it == b"\"b\""));
    }
    typed.write("run.toml", b"steps = 1\nsample = 'caf\xe9'");
    let ran = typed.run(&format!("{TRAIN} --config run.toml"));
    assert!(ran.status == Some(2) && ran.stderr.contains("line 2: this is not UTF-8"), "{ran:?}");
}
