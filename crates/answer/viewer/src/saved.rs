//! The page as a file: it has no server to ask, so it carries the answers to the likely questions.

use std::cmp::Reverse;
use std::io::Write;

use anyhow::Result;
use stackloom_analysis::Weight;
use stackloom_analysis::why::Span;

use crate::answers::{Place, Question, Selected};
use crate::index::{Index, TrackId};
use crate::lanes::LaneKind;
use crate::sources::Sources;

/// Pixels in all lanes together, which bound how far the timeline can be zoomed with more to see.
const PIXELS: usize = 150_000;
const THREADS: usize = 6;
const FUNCTIONS: usize = 40;
const WAITS: usize = 200;
const WHOLE_DETAIL: usize = 8000;
const PART_DETAIL: usize = 500;

pub fn write_saved_page(out: &mut dyn Write, mut index: Index) -> Result<()> {
    index.catch_up();
    let mut pairs = Vec::new();
    for (question, detail) in likely_questions(&index) {
        if let Ok(answer) = index.answer(&question, &Sources::default(), detail) {
            pairs.push(format!("[{},{answer}]", serde_json::to_string(&question)?));
        }
    }
    Ok(out.write_all(crate::page::page(&format!("[{}]", pairs.join(","))).as_bytes())?)
}

fn likely_questions(index: &Index) -> Vec<(Question, usize)> {
    let mut summary = index.summary();
    let lanes: usize = summary.tracks.iter().map(|track| track.lanes.len()).sum();
    let tracks: Vec<_> = summary.tracks.iter().map(|track| track.id).collect();
    let (range, width) =
        (index.since_start(index.bounds()), (PIXELS / lanes.max(1)).max(1200) as u32);
    let mut others = Vec::from_iter(longest_waits(index, &tracks).map(Question::Span));
    others.extend([Question::Summary {}, Question::Timeline { range, width, tracks }]);

    summary.tracks.sort_by_key(|track| Reverse(track.busy));
    let mut selections = vec![(None, Vec::new(), WHOLE_DETAIL)];
    selections.extend(
        summary.tracks.iter().take(THREADS).map(|track| (None, vec![track.id], PART_DETAIL)),
    );
    for slowest in summary.slowest {
        others.push(Question::Span(slowest.place));
        let Ok(span) = index.span(slowest.place) else { continue };
        let (range, Some(track)): (Span, _) = ((span.start, span.end), span.owner) else {
            continue;
        };
        others.push(Question::Why { track, range });
        selections.push((Some(range), vec![track], PART_DETAIL));
    }

    let mut questions = Vec::new();
    for weight in [Weight::Cpu, Weight::OffCpu, Weight::Wall] {
        for (range, tracks, detail) in selections.iter().cloned() {
            let selected = Selected { range, tracks, weight };
            let profile =
                |inverted| (Question::Profile { selected: selected.clone(), inverted }, detail);
            questions.extend([false, true].map(profile));
        }
        let selected = Selected { weight, ..Selected::default() };
        let functions = index.costs(&selected).heaviest_functions(FUNCTIONS).into_iter();
        others.extend(functions.map(|id| Question::Function { selected: selected.clone(), id }));
    }
    questions.extend(others.into_iter().map(|question| (question, PART_DETAIL)));
    questions
}

fn longest_waits(index: &Index, tracks: &[TrackId]) -> impl Iterator<Item = Place> {
    let (from, to) = index.bounds();
    let mut longest = std::collections::BinaryHeap::new();
    for &track in tracks {
        for wait in index.log(track).waits.iter().filter(|wait| wait.end > from && wait.start < to)
        {
            let rank = Reverse((wait.duration(), track, wait.start));
            if longest.len() < WAITS {
                longest.push(rank);
            } else if let Some(mut shortest) =
                longest.peek_mut().filter(|shortest| rank < **shortest)
            {
                *shortest = rank;
            }
        }
    }
    longest.into_iter().map(|Reverse((_, track, start))| Place {
        track,
        lane: (LaneKind::States, 0),
        start: index.trace.since_start(start),
    })
}
