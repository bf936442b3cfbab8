//! Which filters of calls have matched nothing. One process alone cannot tell: a package may be
//! imported only by its children.

use std::collections::BTreeMap;

const MAX_FILTERS: usize = 64;

#[derive(Default)]
pub struct Filters {
    has_matched: BTreeMap<String, bool>,
    is_incomplete: bool,
}

impl Filters {
    pub fn hear(&mut self, filter: &str, has_matched: bool) {
        if let Some(known) = self.has_matched.get_mut(filter) {
            *known |= has_matched;
        } else if self.has_matched.len() < MAX_FILTERS {
            self.has_matched.insert(filter.into(), has_matched);
        }
    }

    pub fn may_have_missed_a_match(&mut self) {
        self.is_incomplete = true;
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let unmatched = self.has_matched.iter().filter(|entry| !entry.1 && !self.is_incomplete);
        unmatched.map(|(filter, _)| {
            format!(
                "{filter} matched no function that was called; give a package's name as it is \
                 imported, or a path"
            )
        })
    }
}
