//! Calls to other servers, by peer, operation and the line that made them.

use std::cmp::Reverse;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Batch, Kind, Nanos, StackId, StringId, Trace};

use crate::names::Names;
use crate::{Analysis, Location, OrderedMap, Scope};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Outbound {
    /// The greatest total first.
    pub outbound: Vec<OutboundTime>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct OutboundTime {
    /// `address:port`, or a socket's path.
    pub peer: Arc<str>,
    /// The shape of what was asked; empty if it could not be read.
    pub operation: Arc<str>,
    pub count: u64,
    pub total_ns: Nanos,
    pub max_ns: Nanos,
    /// With its heaviest stack.
    #[serde(flatten)]
    pub location: Location,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Call {
    pub peer: StringId,
    pub operation: StringId,
    pub stack: StackId,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub count: u64,
    pub total: Nanos,
    longest: Nanos,
}

impl Tally {
    pub fn of(duration: Nanos) -> Self {
        Self { count: 1, total: duration, longest: duration }
    }

    pub fn add(&mut self, more: Self) {
        self.count += more.count;
        self.total = self.total.saturating_add(more.total);
        self.longest = self.longest.max(more.longest);
    }
}

/// Makes [`Outbound`]. A call counts, whole, if it ends within the scope.
#[derive(Clone, Debug, Default)]
pub struct OutboundAnalysis {
    tallies: OrderedMap<Call, Tally>,
}

impl Analysis for OutboundAnalysis {
    type Output = Outbound;

    fn feed(&mut self, _: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            if let Kind::Outbound { operation, peer, duration, .. } = event.kind
                && scope.admits(event)
            {
                let call = Call { peer, operation, stack: event.stack };
                self.tallies.entry(call).or_default().add(Tally::of(duration));
            }
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Outbound {
        let tables = &trace.tables;
        let mut names = Names::new(tables, scope.filter().plumbing);
        self.tallies.sort_by_cached_key(|_, tally| Reverse(tally.total));
        let mut lines = OrderedMap::default();
        for (call, tally) in self.tallies {
            let path = names.path(call.stack);
            let line = names.paths.leaf(names.paths.own_code(tables, path));
            let row = lines.entry((call.peer, call.operation, line));
            row.or_insert((path, Tally::default())).1.add(tally);
        }
        let rows = lines.into_iter().map(|((peer, operation, _), (path, tally))| OutboundTime {
            peer: tables[peer].clone(),
            operation: tables[operation].clone(),
            count: tally.count,
            total_ns: tally.total,
            max_ns: tally.longest,
            location: names.location(path),
        });
        let mut outbound: Vec<_> = rows.collect();
        outbound.sort_by_key(|row| Reverse(row.total_ns));
        Outbound { outbound }
    }
}
