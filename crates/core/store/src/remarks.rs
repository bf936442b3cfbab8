//! The columns of a remarks chunk: losses, notes, and counts of records that are not events.

use anyhow::Result;
use stackloom_model::{Batch, Lost, Tables, TypeId};

use crate::codes::Code;
use crate::columns::{self, Column, id};

#[derive(Default)]
pub struct RemarkColumns([Column; 7]);

impl RemarkColumns {
    pub fn push(&mut self, batch: &Batch) {
        let [cause, count, from, to, notes, folded_type, folded_count] = &mut self.0;
        for lost in &batch.losses {
            cause.put(lost.cause.code());
            count.put(lost.count);
            from.put_delta(lost.from);
            to.put_delta(lost.to);
        }
        for note in &batch.notes {
            notes.put_bytes(note);
        }
        for &(event_type, count) in &batch.folded {
            folded_type.put(event_type.0);
            folded_count.put(count);
        }
    }

    pub fn len(&self) -> usize {
        columns::len(&self.0)
    }

    pub fn take(&mut self) -> Vec<u8> {
        columns::join(&mut self.0)
    }
}

pub fn decode(body: &[u8], tables: &Tables, batch: &mut Batch) -> Result<()> {
    let [cause, count, from, to, notes, folded_type, folded_count] = &mut columns::split(body)?;
    while cause.has_more() {
        let (cause, count) = (Code::from_code(cause.get()), count.get());
        batch.losses.push(Lost { cause, count, from: from.get_delta(), to: to.get_delta() });
    }
    while notes.has_more() {
        batch.notes.push(notes.get_text()?.into());
    }
    while folded_type.has_more() {
        batch.folded.push((TypeId(id(folded_type.get(), &tables.types)?), folded_count.get()));
    }
    Ok(())
}
