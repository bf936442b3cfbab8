//! Findings: the few sentences that say what is wrong, drawn from the other reports.
//!
//! A confident wrong cause is worse than none, and so is an alarm on a healthy program. So each
//! kind has a threshold that ordinary work stays under, and says only what the trace shows.

mod cpu;
mod deadlock;
mod endings;
mod python;
mod requests;
mod waits;

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Nanos, Trace};
pub(crate) use waits::busy_time;

use crate::gc::Collections;
use crate::gil::GilUse;
use crate::imports::Imports;
use crate::processes::Processes;
use crate::requests::Requests;
use crate::tasks::Tasks;
use crate::waits::Waits;
use crate::{Location, Profile, StackText};

const MOST_FINDINGS: usize = 5;
const MS: Nanos = 1_000_000;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Finding {
    pub kind: FindingKind,
    /// One or two plain sentences.
    pub text: String,
    /// The time that it cost, added up over threads and tasks.
    pub total_ns: Nanos,
    pub stack: StackText,
    /// The command that shows more.
    pub command: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum FindingKind {
    Cpu,
    Wait,
    Await,
    Gil,
    Stall,
    Gc,
    Import,
    Throttled,
    Deadlock,
    SlowRequest,
    RepeatedCall,
    Memory,
    Killed,
    Failed,
}

/// What comes before what, whatever time each cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// The program, or a part of it, has stopped working.
    Fatal,
    /// It makes other costs what they are, or will end the program.
    Underlying,
    ByTime,
    /// The user can do little about it.
    Background,
}

/// The reports of one reading.
pub(crate) struct Reports<'a> {
    pub trace: &'a Trace,
    /// The length of the selected time.
    pub duration: Nanos,
    pub cpu_time: Nanos,
    pub busy_time: Nanos,
    pub profile: &'a Profile,
    pub waits: &'a Waits,
    pub gil: &'a GilUse,
    pub tasks: &'a Tasks,
    pub requests: &'a Requests,
    pub collections: Option<&'a Collections>,
    pub imports: &'a Imports,
    pub processes: &'a Processes,
}

#[derive(Default)]
struct Found {
    findings: Vec<(Rank, Finding)>,
    /// The lines whose waiting a finding explains already.
    explained: Vec<String>,
}

impl Found {
    fn add(&mut self, rank: Rank, finding: Finding) {
        let command = format!("stackloom {}", finding.command);
        self.findings.push((rank, Finding { command, ..finding }));
    }

    fn explain(&mut self, location: &Location) {
        self.explained.push(location.line().into());
    }

    fn explains(&self, location: &Location) -> bool {
        self.explained.iter().any(|line| line == location.line())
    }
}

/// The most important first.
pub(crate) fn find(reports: &Reports) -> Vec<Finding> {
    let mut found = Found::default();
    let hot_lines = cpu::hot_lines(reports);
    endings::endings(reports, &mut found);
    endings::memory_growth(reports, &mut found);
    deadlock::deadlock(reports, &mut found);
    waits::lack_of_cpu(reports, hot_lines.first(), &mut found);
    python::garbage_collection(reports, &mut found);
    python::imports(reports, &mut found);
    python::stalls(reports, &mut found);
    python::gil(reports, &mut found);
    cpu::explain_pools(reports, &hot_lines, &mut found);
    requests::repeated_call(reports, &mut found);
    requests::slow_request(reports, &mut found);
    waits::long_waits(reports, &mut found);
    cpu::cpu(reports, &hot_lines, &mut found);

    found.findings.sort_by_key(|(rank, finding)| (*rank, Reverse(finding.total_ns)));
    found.findings.into_iter().map(|(_, finding)| finding).take(MOST_FINDINGS).collect()
}

fn is_at_least(part: u64, percent: u64, whole: u64) -> bool {
    u128::from(part) * 100 >= u128::from(whole) * u128::from(percent)
}

/// To a whole percent, since a sentence needs no more.
fn share(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// `a`, `a and b` or `a, b and c`.
fn listed(items: &[String]) -> String {
    match items {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => items.concat(),
    }
}
