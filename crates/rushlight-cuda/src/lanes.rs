//! Queues a plan's steps on several streams, for a capture that makes a graph with branches of them.

use rushlight_ir::Result;
use rushlight_ir::lanes::{Lane, Turn};

use crate::driver::{Event, Stream};

/// Lets `launch` queue each step on the stream of its lane. All start after what `main` has been
/// given, and `main` goes on after all.
pub(crate) fn queue(
    turns: &[Turn],
    main: &Stream,
    launch: impl Fn(usize, &Stream) -> Result<()>,
) -> Result<()> {
    let end_of = |stream: &Stream| {
        let event = Event::spinning(main.context)?;
        event.record(stream).map(|()| event)
    };
    let mut others: [Option<Stream>; Lane::COUNT] = Default::default();
    let mut is_awaited = vec![false; turns.len()];
    for turn in turns {
        turn.after.iter().for_each(|&step| is_awaited[step] = true);
        if turn.lane != Lane::Main && others[turn.lane as usize].is_none() {
            let stream = others[turn.lane as usize].insert(Stream::new(main.context)?);
            stream.wait_for(&end_of(main)?)?;
        }
    }
    let mut ends: Vec<Option<Event>> = Vec::with_capacity(turns.len());
    for (step, turn) in turns.iter().enumerate() {
        let stream = others[turn.lane as usize].as_ref().unwrap_or(main);
        turn.after.iter().flat_map(|&step| &ends[step]).try_for_each(|end| stream.wait_for(end))?;
        launch(step, stream)?;
        ends.push(is_awaited[step].then(|| end_of(stream)).transpose()?);
    }
    others.iter().flatten().try_for_each(|other| main.wait_for(&end_of(other)?))
}
