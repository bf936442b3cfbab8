//! The ranges that a history remembers, with their fields.

use stackloom_model::MarkRange;

use crate::LongList;

#[derive(Clone, Debug, Default)]
pub(super) struct EndedRanges {
    /// With the start and the end of each one's part of `fields`.
    ranges: LongList<(MarkRange, usize, usize)>,
    fields: LongList<u8>,
}

impl EndedRanges {
    pub fn push(&mut self, range: MarkRange, fields: &[u8]) {
        self.ranges.push((range, self.fields.len(), self.fields.len() + fields.len()));
        self.fields.extend(fields.iter().copied());
    }

    pub fn iter(&self) -> impl Iterator<Item = &MarkRange> {
        self.ranges.iter().map(|(range, ..)| range)
    }

    pub fn with_fields(&self) -> impl Iterator<Item = (MarkRange, &[u8])> {
        self.ranges.iter().map(|&(range, start, end)| (range, &self.fields[start..end]))
    }

    pub fn retain(&mut self, keep: impl Fn(&MarkRange) -> bool) {
        let all = std::mem::take(self);
        for (range, fields) in all.with_fields().filter(|(range, _)| keep(range)) {
            self.push(range, fields);
        }
    }
}
