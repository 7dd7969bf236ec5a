//! Any bytes as a data file are read or refused.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, bytes @ ..] = input else { return };
    let model = ["bert", "llama"][usize::from(choice % 2)];
    let name = ["a.csv", "a.tsv", "a.jsonl", "a.json", "a.txt", "a"][usize::from(choice / 2 % 6)];
    let _ = rushlight_fuzz::preview(model, name, bytes);
});
