use crate::Sandbox;

#[test]
fn an_encoding_is_named_and_never_guessed() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", b"text\nkarta\nop\xb3ata\n");
    let run =
        |flags: &str| sandbox.run(&format!("train --model tiny --data a.csv --dry-run{flags}"));
    run("").fails(&["a.csv, line 3", "not valid UTF-8", "--encoding"]);
    run(" --encoding polish").fails(&["\"polish\" is not known"]);
    assert!(run(" --encoding cp1250").succeeds().stdout.contains("płata"));
    for unicode in ["\u{feff}text\nopłata\n", "text\nopłata\n"] {
        sandbox.write("a.csv", unicode);
        assert!(run(" --encoding cp1250").succeeds().stdout.contains("płata"));
    }
    sandbox
        .write("a.csv", Vec::from_iter("text\nopłata".encode_utf16().flat_map(u16::to_le_bytes)));
    assert!(run(" --encoding utf-16le").succeeds().stdout.contains("płata"));
}

#[test]
fn cached_tokens_are_not_used_for_another_encoding() {
    let sandbox = Sandbox::new();
    // An unused key makes the file large enough for the cache.
    let padding = format!("\", \"id\": \"{}\"}}", "0".repeat(2 << 20));
    sandbox.write("a.jsonl", [b"{\"text\": \"op\xb3ata", padding.as_bytes()].concat());
    for (encoding, text) in [("windows-1252", "p³ata"), ("windows-1250", "płata")] {
        let mut command = sandbox
            .command(&format!("train --model tiny --data a.jsonl --dry-run --encoding {encoding}"));
        let ran = crate::Ran::from(command.env("RUSHLIGHT_CACHE", "cache")).succeeds();
        assert!(ran.stdout.contains(text), "{ran:?}");
    }
    assert_eq!(sandbox.list("cache/tokens").len(), 4);
}

#[test]
#[cfg(target_os = "linux")]
fn a_long_row_gives_a_result_or_an_error_in_little_memory() {
    let sandbox = crate::labels::with_bert();
    let run = |command: &str, header: &str, text: &str| {
        sandbox.write("a.csv", format!("{header}\n{text},0\nb,1\n"));
        let script = format!("ulimit -v 2000000; exec \"$0\" {command} --data a.csv");
        let mut command = std::process::Command::new("sh");
        command
            .args(["-c", &script, env!("CARGO_BIN_EXE_rushlight")])
            .current_dir(sandbox.path(""));
        crate::Ran::from(command.env("RUSHLIGHT_CACHE", "cache").env("RAYON_NUM_THREADS", "2"))
    };
    let ran = run("train --model bert --dry-run", "text,label", &"a b c ".repeat((15 << 20) / 6))
        .succeeds();
    assert!(ran.stderr.contains("1 of 2 rows are longer"), "{ran:?}");
    let train = "train --model tiny --dry-run";
    run(train, "text,id", &"a".repeat(15 << 20)).fails(&["a.csv, line 2", "too little memory"]);
    run(train, "prompt,response", &"a b c ".repeat((15 << 20) / 6)).fails(&["a.csv, line 2"]);
    for (flags, header) in
        [("", "text,id"), ("", "prompt,response"), ("--task completion", "prompt,response")]
    {
        run(&format!("predict --model tiny --device cpu {flags}"), header, &"a".repeat(5 << 20))
            .fails(&["a.csv, line 2", "too little memory"]);
    }
}
