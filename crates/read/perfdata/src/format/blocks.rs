//! The blocks of a recording that are still needed, by serial number.

use std::collections::VecDeque;

use super::input::Block;

#[derive(Default)]
pub(super) struct Blocks {
    held: VecDeque<Option<Block>>,
    first: u32,
    pub owned_bytes: usize,
    /// How many of those were left by the last [`Self::keep_only`].
    pub kept_bytes: usize,
}

impl Blocks {
    pub fn push(&mut self, block: Block) -> u32 {
        self.owned_bytes += if let Block::Owned(bytes) = &block { bytes.len() } else { 0 };
        self.held.push_back(Some(block));
        self.first + self.held.len() as u32 - 1
    }

    #[inline]
    pub fn get(&self, serial: u32) -> &[u8] {
        self.held[(serial - self.first) as usize].as_deref().unwrap_or_default()
    }

    pub fn keep_only(&mut self, serials: impl Iterator<Item = u32>) {
        let mut used = vec![false; self.held.len()];
        serials.for_each(|serial| used[(serial - self.first) as usize] = true);
        for (block, _) in self.held.iter_mut().zip(used).filter(|(_, used)| !used) {
            if let Some(Block::Owned(bytes)) = block.take() {
                self.owned_bytes -= bytes.len();
            }
        }
        self.kept_bytes = self.owned_bytes;
        while self.held.pop_front_if(|block| block.is_none()).is_some() {
            self.first += 1;
        }
    }
}
