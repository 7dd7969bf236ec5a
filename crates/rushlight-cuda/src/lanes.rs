//! Queues a plan's steps on several streams. A capture makes a graph with branches of them.

use rushlight_ir::Result;
use rushlight_ir::lanes::{Lane, Turn};

use crate::driver::{Event, Stream};

/// Lets `launch` queue each step on the stream of its lane, which for collectives is `peers`. All start
/// after what `main` has been given, and `main` goes on after all.
pub(crate) fn queue(
    turns: &[Turn],
    [main, peers]: [&Stream; 2],
    mut launch: impl FnMut(usize, &Stream) -> Result<()>,
) -> Result<()> {
    let end_of = |stream: &Stream| {
        let event = Event::spinning(main.context)?;
        event.record(stream).map(|()| event)
    };
    let has = |lane| turns.iter().any(|turn| turn.lane == lane);
    let made = |lane| if has(lane) { Stream::new(main.context).map(Some) } else { Ok(None) };
    let (from_host, to_host) = (made(Lane::FromHost)?, made(Lane::ToHost)?);
    let other = |lane| match lane {
        Lane::Main => None,
        Lane::FromHost => from_host.as_ref(),
        Lane::ToHost => to_host.as_ref(),
        Lane::Peers => Some(peers),
    };
    let lanes = [Lane::FromHost, Lane::ToHost, Lane::Peers].into_iter().filter(|&lane| has(lane));
    let others = Vec::from_iter(lanes.filter_map(other));
    others.iter().try_for_each(|other| other.wait_for(&end_of(main)?))?;

    let mut is_awaited = vec![false; turns.len()];
    for &step in turns.iter().flat_map(|turn| &turn.after) {
        is_awaited[step] = true;
    }
    let mut ends: Vec<Option<Event>> = Vec::with_capacity(turns.len());
    let queued = turns.iter().enumerate().try_for_each(|(step, turn)| {
        let stream = other(turn.lane).unwrap_or(main);
        turn.after.iter().flat_map(|&step| &ends[step]).try_for_each(|end| stream.wait_for(end))?;
        launch(step, stream)?;
        ends.push(if is_awaited[step] { Some(end_of(stream)?) } else { None });
        Ok(())
    });
    // Work that fails halfway still uses its buffers, whose release waits only for `main`.
    queued.and(others.iter().try_for_each(|other| main.wait_for(&end_of(other)?)))
}
