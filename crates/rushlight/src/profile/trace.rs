//! A profile as Chrome's trace events.

use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

use super::labels::Label;
use super::phase::Phase;
use super::{HostWork, Profile, Slice};

/// Of the names in `cat`, `args` and `otherData`.
const FORMAT_VERSION: u32 = 1;

impl Profile {
    /// Writes Chrome trace events, which [Perfetto](https://ui.perfetto.dev) opens: a lane for each
    /// host thread and stream, and one complete event for each kernel and copy.
    pub fn write_trace(&self, to: impl Write) -> io::Result<()> {
        let mut to = BufWriter::new(to);
        let about = json!({"version": FORMAT_VERSION, "steps": self.counts.steps});
        let process =
            json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.device}});
        write!(to, r#"{{"otherData":{about},"traceEvents":[{process}"#)?;
        let lanes = (1..).zip(&self.lanes).map(|(lane, name)| {
            json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": lane, "args": {"name": name}})
        });
        let host =
            self.host.iter().map(|work| event(work, host_name(work.what), "host", json!({})));
        let launches = self.launches.iter().map(|launch| {
            let label = &launch.what;
            let category = if label.phase == Phase::Copy { "copy" } else { "kernel" };
            event(launch, &label.name, category, arguments(label))
        });
        for event in lanes.chain(host).chain(launches) {
            write!(to, ",\n{event}")?;
        }
        writeln!(to, "]}}")?;
        to.flush()
    }
}

fn event<T>(slice: &Slice<T>, name: &str, category: &str, arguments: Value) -> Value {
    let [start, length] = [slice.start, slice.end - slice.start].map(|nanos| nanos as f64 / 1e3);
    json!({
        "ph": "X", "name": name, "cat": category, "pid": 1, "tid": slice.lane + 1,
        "ts": start, "dur": length, "args": arguments,
    })
}

fn arguments(label: &Label) -> Value {
    let Label { phase, module, source, detail, bytes, flops, .. } = label;
    let mut arguments = json!({"bytes": bytes});
    if *phase != Phase::Copy {
        arguments["pass"] = phase.name().into();
        arguments["module"] = module.as_str().into();
        arguments["flops"] = (*flops).into();
    }
    for (key, text) in [("source", source), ("detail", detail)] {
        if let Some(text) = text {
            arguments[key] = text.as_str().into();
        }
    }
    arguments
}

fn host_name(work: HostWork) -> &'static str {
    match work {
        HostWork::Record => "record",
        HostWork::Submit => "submit",
        HostWork::Compile => "compile",
        HostWork::Copy => "queue a copy",
    }
}
