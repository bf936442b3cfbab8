//! Plays a file back as if it were being recorded now.

use std::time::{Duration, Instant};

use anyhow::Result;
use stackloom_model::{Batch, ByteRange, Event, Header, Nanos, Progress, Source};

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Holds each event back until as much time has passed since the first read as had in the trace.
pub fn at_recorded_pace(source: Box<dyn Source>) -> Box<dyn Source> {
    let (held, progress) = (Batch::default(), Progress::More(None));
    Box::new(Paced { source, held, given: 0, progress, began: None })
}

struct Paced {
    source: Box<dyn Source>,
    held: Batch,
    /// How many of the held events have been passed on.
    given: usize,
    progress: Progress,
    began: Option<Instant>,
}

impl Source for Paced {
    fn header(&self) -> &Header {
        self.source.header()
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        let (began, start) = (*self.began.get_or_insert_with(Instant::now), self.header().start);
        let now = || start.saturating_add(began.elapsed().as_nanos() as Nanos);
        let is_spent =
            |paced: &Self, now| paced.given == paced.held.events.len() && paced.held.reached <= now;
        batch.clear();
        if is_spent(self, now()) && matches!(self.progress, Progress::More(_)) {
            self.progress = self.source.read(batch)?;
            std::mem::swap(&mut batch.events, &mut self.held.events);
            std::mem::swap(&mut batch.bytes, &mut self.held.bytes);
            (self.held.reached, self.given) = (batch.reached, 0);
            batch.events.clear();
            batch.bytes.clear();
        }
        let waiting = &self.held.events[self.given..];
        let next = waiting.first().map_or(self.held.reached, |event| event.time);
        std::thread::sleep(Duration::from_nanos(next.saturating_sub(now())).min(LONGEST_PAUSE));

        let now = now();
        for event in waiting.iter().take_while(|event| event.time <= now) {
            let [payload, attributes] = [event.payload, event.attributes]
                .map(|span| ByteRange::append(&mut batch.bytes, span.of(&self.held.bytes)));
            batch.events.push(Event { payload, attributes, ..*event });
        }
        self.given += batch.events.len();
        batch.reached = self.held.reached.min(now);
        Ok(if is_spent(self, now) { self.progress } else { Progress::More(None) })
    }
}
