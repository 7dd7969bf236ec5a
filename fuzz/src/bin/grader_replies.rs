//! Any output of a grader's command gives grades or is refused.

#![no_main]

use rushlight::Device;
use rushlight_fuzz::{allow, model, start_from, write};
use rushlight_models::ModelFiles;
use rushlight_train::{EvalSettings, evaluate};

const ROWS: &[u8] = b"prompt,response\na,b\nc,d\ne,f\n";
const REPLIES: [&str; 3] = ["1\n0\n0.5\n", " -1e308\r\n+.5\r\n7.\r\n\r\n", "1\nNaN\ninf"];

start_from!(REPLIES.map(Vec::from).into());

libfuzzer_sys::fuzz_target!(|replies: &[u8]| {
    // SAFETY: this installs no handler. It is what Rust's own `main` does, which a target lacks.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let mut settings = EvalSettings::new(write("rows.csv", ROWS));
    let command = format!("cat '{}'", write("replies", replies).display());
    settings.grading.grader_command = Some(command);
    settings.sampling.max_tokens = Some(1);
    let files = ModelFiles::folder(model("llama")).unwrap();
    allow(evaluate(&files, &settings, &Device::cpu().unwrap(), |_| {}));
});
