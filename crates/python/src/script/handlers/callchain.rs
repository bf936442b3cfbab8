//! The list of dictionaries that stands for a stack.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use stackloom_model::{FrameId, Tables};

use super::reuse::{Guard, Sealed};
use crate::script::event::{View, dso};
use crate::script::objects::{Keys, Strings};

/// At about 600 bytes each.
const MAX_KEPT_ENTRIES: usize = 1 << 17;

struct Entry<'py> {
    frame: Sealed<'py>,
    symbol: Option<Sealed<'py>>,
}

/// The entries that one frame has had. A recursive stack needs several.
#[derive(Default)]
struct Slot<'py> {
    first: Option<Entry<'py>>,
    more: Vec<Option<Entry<'py>>>,
    /// The latest chain that used it, and how often.
    chain: u64,
    uses: usize,
}

pub struct Callchains<'py> {
    guard: Guard,
    slots: Vec<Slot<'py>>,
    kept: usize,
    chains: u64,
    frames: Vec<FrameId>,
    entries: Vec<Bound<'py, PyDict>>,
}

impl<'py> Callchains<'py> {
    pub fn new(guard: Guard) -> Self {
        Self {
            guard,
            slots: Vec::new(),
            kept: 0,
            chains: 0,
            frames: Vec::new(),
            entries: Vec::new(),
        }
    }

    #[inline]
    pub fn list(
        &mut self,
        view: &View,
        keys: &Keys<'py>,
        strings: &mut Strings<'py>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, guard, tables) = (keys.ip.py(), self.guard, view.tables);
        if view.event.stack.is_none() {
            return Ok(PyList::empty(py));
        }
        if self.kept > MAX_KEPT_ENTRIES {
            self.slots.clear();
            self.kept = 0;
        }
        self.slots.resize_with(tables.frames.len(), Slot::default);
        self.chains += 1;
        view.visibility.collect(view.event.stack, tables, &mut self.frames);
        for &frame in &self.frames {
            let slot = &mut self.slots[frame.index()];
            slot.uses = if slot.chain == self.chains { slot.uses + 1 } else { 0 };
            slot.chain = self.chains;
            if slot.uses > slot.more.len() {
                slot.more.push(None);
            }
            let kept = if slot.uses == 0 { &mut slot.first } else { &mut slot.more[slot.uses - 1] };
            let is_as_new = |entry: &Entry| {
                guard.is_intact(&entry.frame, 1)
                    && entry.symbol.as_ref().is_none_or(|it| guard.is_intact(it, 2))
            };
            let entry = match kept {
                Some(entry) if is_as_new(entry) => entry,
                _ => {
                    self.kept += usize::from(kept.is_none());
                    kept.insert(new_entry(frame, tables, guard, keys, strings)?)
                }
            };
            self.entries.push(entry.frame.dict.clone());
        }
        PyList::new(py, self.entries.drain(..))
    }
}

fn new_entry<'py>(
    frame: FrameId,
    tables: &Tables,
    guard: Guard,
    keys: &Keys<'py>,
    strings: &mut Strings<'py>,
) -> PyResult<Entry<'py>> {
    let (function, site) = (tables.function_of(frame), &tables[tables[frame].site]);
    let (entry, mut symbol) = (PyDict::new(keys.ip.py()), None);
    entry.set_item(&keys.ip, site.address)?;
    if !function.unnamed {
        let dict = PyDict::new(entry.py());
        dict.set_item(&keys.start, site.symbol_start)?;
        dict.set_item(&keys.end, site.symbol_end)?;
        dict.set_item(&keys.binding, site.binding)?;
        dict.set_item(&keys.name, strings.of_id(function.name, tables))?;
        entry.set_item(&keys.sym, &dict)?;
        entry.set_item(&keys.sym_off, site.symbol_offset)?;
        symbol = Some(guard.seal(dict));
    }
    if let Some(file) =
        tables[function.file].rsplit(['/', '\\']).next().filter(|file| !file.is_empty())
    {
        entry.set_item(
            &keys.sym_srcline,
            strings.of_text(&format!("{file}:{}", tables[frame].line)),
        )?;
    }
    if let Some(path) = dso(function, tables) {
        entry.set_item(&keys.dso, strings.of_text(path))?;
    }
    Ok(Entry { frame: guard.seal(entry), symbol })
}
