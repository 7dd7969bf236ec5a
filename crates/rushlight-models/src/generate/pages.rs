//! Which pages of the cache are in use.

use std::collections::BTreeSet;

/// The tokens in a page.
pub(super) const PAGE_SIZE: usize = 16;

/// Hands out the lowest free page, so that the cache need reach only as far as the most that were
/// ever in use at once.
#[derive(Default)]
pub(super) struct Pages {
    /// How many sequences hold each page.
    holders: Vec<usize>,
    free: BTreeSet<u32>,
}

impl Pages {
    pub fn take(&mut self) -> u32 {
        let page = self.free.pop_first().unwrap_or_else(|| {
            self.holders.push(0);
            self.holders.len() as u32 - 1
        });
        self.share(page)
    }

    /// Gives `page` one more holder.
    pub fn share(&mut self, page: u32) -> u32 {
        self.holders[page as usize] += 1;
        page
    }

    pub fn release(&mut self, pages: &[u32]) {
        for &page in pages {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.insert(page);
            }
        }
    }

    pub fn in_use(&self) -> usize {
        self.reach() - self.free.len()
    }

    /// Every page so far has been below this.
    pub fn reach(&self) -> usize {
        self.holders.len()
    }
}
