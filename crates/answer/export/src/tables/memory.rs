//! The `memory` table: the five weights of memory, by thread and stack.

use indexmap::IndexMap;
use stackloom_analysis::ledger::Ledger;
use stackloom_analysis::{Scope, Weight};
use stackloom_model::{Batch, StackId, Thread, ThreadId, Trace};

use super::{Collected, StackIds, Table};

/// In the order of their columns.
const WEIGHTS: [Weight; 5] =
    [Weight::Live, Weight::Peak, Weight::Allocated, Weight::Touched, Weight::Copied];

#[derive(Default)]
pub struct MemorySums {
    ledger: Ledger,
    sums: IndexMap<(ThreadId, StackId), [u64; WEIGHTS.len()]>,
}

impl MemorySums {
    pub fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            self.ledger.event(&trace.tables, event, scope);
            for (column, weight) in WEIGHTS.iter().enumerate() {
                if let Some(bytes) = weight.bytes_of(&event.kind).filter(|_| scope.admits(event)) {
                    self.add((event.thread, event.stack), column, bytes);
                }
            }
        }
    }

    fn add(&mut self, key: (ThreadId, StackId), column: usize, bytes: u64) {
        let sum = &mut self.sums.entry(key).or_default()[column];
        *sum = sum.saturating_add(bytes);
    }

    pub fn finish(mut self, trace: &Trace, stacks: &mut StackIds, out: &mut Collected) {
        let (tables, ledger) = (&trace.tables, std::mem::take(&mut self.ledger));
        for (column, weight) in WEIGHTS.iter().enumerate() {
            for block in ledger.held(weight) {
                self.add((block.thread, block.stack), column, block.bytes);
            }
        }
        for ((thread, stack), sums) in self.sums {
            let Thread { pid, tid, process, name } = tables[thread];
            let (id, function) = stacks.of(stack, tables, out);
            let frame = stacks.own_frame(stack, tables);
            let own = tables.function_of(frame);
            out.add(Table::Memory, |row| {
                row.number(pid).number(tid).text(&tables[process]).text(&tables[name]);
                row.signed(id).text(function).text(&tables[own.name]);
                row.text(stacks.homes.of(tables, own)).number(tables[frame].line);
                sums.into_iter().fold(row, |row, bytes| row.number(bytes))
            });
        }
    }
}
