//! The page as a file: it has no server to ask, so it carries the answers to the likely questions.

use std::cmp::Reverse;
use std::io::Write;

use anyhow::Result;
use indexmap::IndexSet;
use serde::Serialize;
use stackloom_analysis::{SourceFiles, Weight};

use crate::answers::{Question, RangeOrder, Selected, SpanAddress};
use crate::index::Index;
use crate::lanes::LaneKind;
use crate::page::SavedPage;
use crate::tracks::TrackId;

/// Pixels in all lanes together, which bound how far the timeline can be zoomed with more to see.
const PIXELS: usize = 150_000;
const THREADS: usize = 6;
/// So many names have their ranges listed and their longest explained.
const NAMES: usize = 20;
/// So many of the longest ranges of each are explained too, without their flame graphs.
const RANGES: usize = 10;
const WAITS: usize = 200;
const WHOLE_DETAIL: usize = 8000;
const PART_DETAIL: usize = 500;

/// Pairs of a question and its answer, as JSON.
struct Answers<'a>(SavedPage<'a>);

impl Answers<'_> {
    fn add(&mut self, question: &Question, answer: &impl Serialize) -> Result<()> {
        Ok(self.0.add(&serde_json::to_string(&(question, answer))?)?)
    }

    /// Both flame graphs of a selection, and the details of each function that they list.
    fn add_selection(&mut self, index: &Index, selected: &Selected, detail: usize) -> Result<()> {
        let findings = index.findings().into_iter().map(|finding| finding.evidence);
        let mut listed: IndexSet<_> = findings.filter_map(|evidence| evidence.function).collect();
        for inverted in [false, true] {
            let profile = index.profile(selected, inverted, detail);
            listed.extend(profile.functions.iter().map(|function| function.id()));
            self.add(&Question::Profile { selected: selected.clone(), inverted }, &profile)?;
        }
        let mut breakdowns = index.breakdowns(&index.costs(selected), |id| listed.contains(&id));
        for id in listed {
            let breakdown = breakdowns.remove(&id).unwrap_or_default();
            let question = Question::Function { selected: selected.clone(), id };
            self.add(&question, &index.function_answer(selected, id, breakdown, None))?;
        }
        Ok(())
    }
}

pub fn write_saved_page(out: &mut dyn Write, mut index: Index) -> Result<()> {
    index.catch_up();
    let (questions, selections) = likely_questions(&index);
    let mut answers = Answers(SavedPage::new(out)?);
    for question in questions {
        if let Ok(answer) = index.answer(&question, &SourceFiles::Within(Vec::new()), PART_DETAIL) {
            answers.0.add(&format!("[{},{answer}]", serde_json::to_string(&question)?))?;
        }
    }
    for selected in selections {
        let is_whole = selected.range.is_none() && selected.tracks.is_empty();
        let times = [Weight::Cpu, Weight::OffCpu, Weight::Wall];
        for weight in times.into_iter().chain(index.memory_log.weights()) {
            let detail = if is_whole { WHOLE_DETAIL } else { PART_DETAIL };
            answers.add_selection(&index, &Selected { weight, ..selected.clone() }, detail)?;
        }
    }
    Ok(answers.0.finish()?)
}

fn likely_questions(index: &Index) -> (Vec<Question>, Vec<Selected>) {
    let mut summary = index.summary();
    let lanes: usize = summary.tracks.iter().map(|track| track.lanes.len()).sum();
    let tracks: Vec<_> = summary.tracks.iter().map(|track| track.id).collect();
    let (range, width) =
        (index.since_start(index.bounds()), (PIXELS / lanes.max(1)).max(1200) as u32);
    let mut others = Vec::from_iter(longest_waits(index, &tracks).map(Question::Span));
    others.extend([
        Question::Summary {},
        Question::Changes {},
        Question::Timeline { range, width, tracks },
    ]);

    summary.tracks.sort_by_key(|track| Reverse(track.busy));
    let of_track = |range, track| Selected { range, tracks: vec![track], ..Selected::default() };
    let mut selections = vec![Selected::default()];
    selections.extend(summary.tracks.iter().take(THREADS).map(|track| of_track(None, track.id)));
    for group in summary.slowest.iter().take(NAMES) {
        let key = group.key;
        others.extend(
            [RangeOrder::Longest, RangeOrder::First].map(|order| Question::Ranges { key, order }),
        );
        let Ok(listed) = index.ranges(key, RangeOrder::Longest) else { continue };
        for (rank, place) in listed.rows.iter().map(|row| row.place).take(RANGES).enumerate() {
            others.push(Question::Span(place));
            let Ok(span) = index.span(place) else { continue };
            let (range, Some(track)) = ((span.start, span.end), span.owner) else { continue };
            others.push(Question::Why { track, range, lane: Some(place.lane.0) });
            selections.extend((rank == 0).then(|| of_track(Some(range), track)));
        }
    }
    for evidence in summary.findings.iter().map(|finding| &finding.evidence) {
        if let Some((range, track)) = evidence.range.zip(evidence.track) {
            others.push(Question::Why { track, range, lane: None });
            selections.push(of_track(Some(range), track));
        }
    }
    (others, selections)
}

fn longest_waits(index: &Index, tracks: &[TrackId]) -> impl Iterator<Item = SpanAddress> {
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
    longest.into_iter().map(|Reverse((_, track, start))| SpanAddress {
        track,
        lane: (LaneKind::States, 0),
        start: index.trace.since_start(start),
    })
}
