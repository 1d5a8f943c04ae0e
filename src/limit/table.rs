//! Usage by key fingerprint, in about 35 bytes a key.

use hashbrown::HashTable;

use super::Usage;

/// Entries to a block: 8 KiB less a little. Fixed blocks are never copied as the table grows, and
/// leave the allocator no outgrown copies.
const BLOCK: usize = 341;

struct Entry {
    key: u64,
    usage: Usage,
}

/// Dense 24-byte entries behind a `u32` index.
///
/// Keys must already be keyed hashes: they serve as their own hash.
#[derive(Default)]
pub(crate) struct KeyTable {
    index: HashTable<u32>,
    blocks: Vec<Vec<Entry>>,
}

fn entry(blocks: &[Vec<Entry>], position: u32) -> &Entry {
    &blocks[position as usize / BLOCK][position as usize % BLOCK]
}

impl KeyTable {
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// The position of `key`, which holds until the next removal.
    #[inline]
    pub fn find(&self, key: u64) -> Option<u32> {
        self.index.find(key, |&position| entry(&self.blocks, position).key == key).copied()
    }

    #[inline]
    pub fn at(&mut self, position: u32) -> (u64, &mut Usage) {
        let entry = &mut self.blocks[position as usize / BLOCK][position as usize % BLOCK];
        (entry.key, &mut entry.usage)
    }

    /// Adds a key that is not in the table, and gives its position.
    pub fn insert(&mut self, key: u64, usage: Usage) -> u32 {
        let position = self.len();
        if position / BLOCK == self.blocks.len() {
            self.blocks.push(Vec::with_capacity(if position == 0 { 1 } else { BLOCK }));
        }
        let block = &mut self.blocks[position / BLOCK];
        if block.len() == block.capacity() {
            block.reserve_exact(block.len().min(BLOCK - block.len()));
        }
        block.push(Entry { key, usage });
        let blocks = &self.blocks;
        self.index.insert_unique(key, position as u32, |&other| entry(blocks, other).key);
        position as u32
    }

    /// Removes the entry at `position`. The last entry takes its place.
    pub fn remove(&mut self, position: u32) {
        let key = entry(&self.blocks, position).key;
        if let Ok(found) = self.index.find_entry(key, |&other| other == position) {
            found.remove();
        }
        let last = self.len();
        let Some(moved) = self.blocks[last / BLOCK].pop() else { return };
        if let Some(slot) = self.index.find_mut(moved.key, |&other| other as usize == last) {
            *slot = position;
            self.blocks[position as usize / BLOCK][position as usize % BLOCK] = moved;
        }
    }

    /// Returns the memory of removed entries.
    pub fn shrink(&mut self) {
        self.blocks.truncate(self.len() / BLOCK + 1);
        if self.index.capacity() > 64.max(4 * self.len()) {
            let blocks = &self.blocks;
            self.index.shrink_to_fit(|&position| entry(blocks, position).key);
        }
    }
}
