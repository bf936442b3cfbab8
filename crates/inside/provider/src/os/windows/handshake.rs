//! How a new process meets its recorders before its first event.
//!
//! A recorder waits at an event, its endpoint, which is named for its target. A process sets those of
//! itself, of its ancestors and of the tokens in its environment. For each it makes an event of its
//! own, by which the recorder knows it, and lets it run on.

use std::io;
use std::time::{Duration, Instant};

use stackloom_win32::{Listing, is_signalled};

use super::{Event, Memory};
use crate::launch::TOKENS_VARIABLE;
use crate::shared::SLOTS;

/// The longest that a process waits for recorders that are stopped or busy.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// `target` is a token, or a pid, where 0 stands for all. Several sessions can have one target, so
/// each takes the first name that is free.
pub fn endpoint_names(target: String) -> impl Iterator<Item = String> {
    (0..SLOTS).map(move |number| format!("endpoint-{target}-{number}"))
}

pub fn answer_name(endpoint: &str, pid: u32) -> String {
    format!("{endpoint}-for-{pid}")
}

/// Lets every recorder of this process attach to its memory, or find that there is none.
pub fn announce(_: Result<&Memory, &io::Error>) {
    let (tokens, pid) = (std::env::var(TOKENS_VARIABLE).unwrap_or_default(), std::process::id());
    let lineage = Listing::take(false).map_or(vec![pid], |listing| listing.lineage(pid).collect());
    let pids = lineage.into_iter().chain([0]).map(|pid| pid.to_string());
    let endpoints =
        tokens.split_whitespace().map(String::from).chain(pids).flat_map(endpoint_names);
    let notify = |name: String| {
        let (endpoint, answer) = (Event::open(&name)?, Event::create(&answer_name(&name, pid))?);
        endpoint.set();
        Some(answer)
    };
    let (answers, began) = (Vec::from_iter(endpoints.filter_map(notify)), Instant::now());
    for answer in answers {
        is_signalled(&answer.0, ANSWER_TIMEOUT.saturating_sub(began.elapsed()));
    }
}
