//! Reads built-in objects: strings, containers and the attributes of instances.
//!
//! Every length comes from the process, so each has a limit.

use crate::{ABSENT, Layout, Memory, Objects, Offsets, RawStr};

const MAX_STR_CHARS: u64 = 4096;
const MAX_BYTES: u64 = 1 << 20;
pub(crate) const MAX_ITEMS: u64 = 1 << 18;

const MAX_MEMBERS: u32 = 64;

/// The size of `PyMemberDef`, which begins with a name, and where it has its offset.
const MEMBER_BYTES: u32 = 40;
const MEMBER_OFFSET: u32 = 16;

const INLINE_VALUES: u64 = 1 << 2;
const MANAGED_DICT: u64 = 1 << 4;

/// An address plus an offset. The address may be any garbage.
#[inline]
pub(crate) fn at(address: u64, offset: u32) -> u64 {
    address.wrapping_add(offset.into())
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// 0 in a dictionary whose keys are all strings, from 3.11.
    pub hash: u64,
    pub key: u64,
    pub value: u64,
}

pub(crate) struct Heap<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
    pub objects: &'a Objects,
}

impl<'a, M: Memory> Heap<'a, M> {
    pub fn new(memory: &'a M, offsets: &'a Offsets) -> Self {
        Self { memory, layout: &offsets.layout, objects: &offsets.objects }
    }

    #[inline]
    pub fn word(&self, address: u64, offset: u32) -> Option<u64> {
        (offset != ABSENT).then(|| self.memory.u64(at(address, offset)))?
    }

    /// As [`Self::word`], but `None` for a null pointer.
    #[inline]
    pub fn pointer(&self, address: u64, offset: u32) -> Option<u64> {
        self.word(address, offset).filter(|&pointer| pointer != 0)
    }

    #[inline]
    pub fn int(&self, address: u64, offset: u32) -> Option<u32> {
        (offset != ABSENT).then(|| self.memory.u32(at(address, offset)))?
    }

    /// An `unsigned long`, which has 32 bits on Windows.
    #[inline]
    pub fn long(&self, address: u64, offset: u32) -> Option<u64> {
        if cfg!(windows) {
            self.int(address, offset).map(u64::from)
        } else {
            self.word(address, offset)
        }
    }

    /// The object's `index`th pointer after its header.
    pub fn slot(&self, object: u64, index: u32) -> Option<u64> {
        self.pointer(object, self.objects.header + 8 * index)
    }

    fn bytes_at(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.memory.read(address, &mut bytes).map(|()| bytes)
    }

    pub fn words_at(&self, address: u64, count: u64) -> Option<Vec<u64>> {
        let mut words = vec![0; (count <= 3 * MAX_ITEMS).then_some(count as usize)?];
        self.memory.read(address, bytemuck::cast_slice_mut(&mut words)).map(|()| words)
    }

    pub fn type_of(&self, object: u64) -> Option<u64> {
        self.pointer(object, self.layout.object_type)
    }

    /// The start of a type's name.
    pub fn type_name(&self, class: u64) -> Option<Vec<u8>> {
        self.c_name(self.pointer(class, self.objects.type_name)?)
    }

    fn c_name(&self, address: u64) -> Option<Vec<u8>> {
        let mut name = self.bytes_at(address, 32)?;
        name.truncate(name.iter().position(|&byte| byte == 0).unwrap_or(name.len()));
        Some(name)
    }

    pub fn is(&self, object: u64, type_name: &str) -> bool {
        let name = self.type_of(object).and_then(|class| self.type_name(class));
        name.is_some_and(|name| name == type_name.as_bytes())
    }

    pub fn str(&self, object: u64) -> Option<String> {
        let layout = self.layout;
        let state = self.int(object, layout.str_state)? >> layout.str_kind_shift;
        let kind = Some(state & 7).filter(|kind| kind.is_power_of_two())?;
        let data = match (state & 8 != 0, state & 16 != 0) {
            (true, true) => at(object, layout.str_ascii_data),
            (true, false) => at(object, layout.str_compact_data),
            (false, _) => self.pointer(object, layout.str_compact_data)?,
        };
        let length = self.word(object, layout.str_length)?.min(MAX_STR_CHARS);
        Some(RawStr { kind, bytes: &self.bytes_at(data, length * u64::from(kind))? }.decode())
    }

    pub fn str_is(&self, object: u64, text: &str) -> bool {
        self.word(object, self.layout.str_length) == Some(text.len() as u64)
            && self.str(object).is_some_and(|found| found == text)
    }

    pub fn bytes(&self, object: u64) -> Option<Vec<u8>> {
        let length = self.word(object, self.layout.bytes_length)?.min(MAX_BYTES);
        self.bytes_at(at(object, self.layout.bytes_data), length)
    }

    /// A positive `int` of up to 60 bits, from 3.12.
    pub fn small_int(&self, object: u64) -> Option<u64> {
        let digit = |index: u32| self.int(object, self.objects.header + 8 + 4 * index);
        match self.slot(object, 0)? >> 3 {
            1 => Some(digit(0)?.into()),
            2 => Some(u64::from(digit(1)?) << 30 | u64::from(digit(0)?)),
            _ => None,
        }
    }

    pub fn tuple(&self, object: u64, limit: u64) -> Option<Vec<u64>> {
        self.words_at(at(object, self.objects.tuple_items), self.slot(object, 0)?.min(limit))
    }

    pub fn list(&self, object: u64, limit: u64) -> Option<Vec<u64>> {
        let items = self.pointer(object, self.objects.list_items)?;
        self.words_at(items, self.slot(object, 0)?.min(limit))
    }

    pub fn set(&self, object: u64) -> Option<Vec<u64>> {
        let slots = self.word(object, self.objects.set_mask)?.min(MAX_ITEMS) + 1;
        let table = self.words_at(self.pointer(object, self.objects.set_table)?, 2 * slots)?;
        let live = table.as_chunks().0.iter().filter(|&&[key, hash]| key != 0 && hash != u64::MAX);
        Some(live.map(|&[key, _]| key).collect())
    }

    /// Changes when a key is added to the dictionary.
    pub fn dict_extent(&self, dict: u64) -> Option<(u64, u64)> {
        let keys = self.pointer(dict, self.objects.dict_keys)?;
        Some((keys, self.word(keys, self.objects.keys_count)?))
    }

    pub fn dict(&self, dict: u64) -> Option<Vec<Entry>> {
        let keys = self.pointer(dict, self.objects.dict_keys)?;
        self.entries(keys, self.pointer(dict, self.objects.dict_values))
    }

    /// `values` is the separate array of a dictionary that shares its keys.
    fn entries(&self, keys: u64, values: Option<u64>) -> Option<Vec<Entry>> {
        let objects = self.objects;
        let (index_bytes, has_hashes) = if objects.keys_kind == ABSENT {
            let slots = self.word(keys, 8)?.min(1 << 30);
            (slots * (1 + u64::from(slots > 0xff) + 2 * u64::from(slots > 0xffff)), true)
        } else {
            let [log2] = self.memory.array(at(keys, objects.keys_log2_index_bytes))?;
            (1 << (log2 & 31), self.memory.array(at(keys, objects.keys_kind))? == [0])
        };
        let count = self.word(keys, objects.keys_count)?.min(MAX_ITEMS);
        let width = 2 + usize::from(has_hashes);
        let start = at(keys, objects.keys_indices).wrapping_add(index_bytes);
        let words = self.words_at(start, count * width as u64)?;
        let entries = words.chunks_exact(width).zip(0..).filter_map(|(entry, index)| {
            let value = match values {
                Some(values) => self.word(values, objects.values_items + 8 * index)?,
                None => entry[width - 1],
            };
            let hash = if has_hashes { entry[0] } else { 0 };
            (value != 0).then_some(Entry { hash, key: entry[width - 2], value })
        });
        Some(entries.collect())
    }

    pub fn find(&self, entries: &[Entry], key: &str) -> Option<u64> {
        entries.iter().find(|entry| self.str_is(entry.key, key)).map(|entry| entry.value)
    }

    /// An attribute that the instance, or module, itself holds.
    pub fn attribute(&self, object: u64, name: &str) -> Option<u64> {
        let in_dict = self.attributes(object).and_then(|entries| self.find(&entries, name));
        in_dict.or_else(|| self.pointer(object, self.member(self.type_of(object)?, name)?))
    }

    /// The offset of an attribute that the class names in its `__slots__`.
    pub fn member(&self, class: u64, name: &str) -> Option<u32> {
        let members = self.pointer(class, self.objects.type_members)?;
        let members = (0..MAX_MEMBERS).map(|index| at(members, index * MEMBER_BYTES));
        let mut named = members.map_while(|member| Some((member, self.pointer(member, 0)?)));
        let (member, _) =
            named.find(|&(_, text)| self.c_name(text).is_some_and(|it| it == name.as_bytes()))?;
        self.int(member, MEMBER_OFFSET)
    }

    fn attributes(&self, object: u64) -> Option<Vec<Entry>> {
        let objects = self.objects;
        let class = self.type_of(object)?;
        let flags = self.long(class, objects.type_flags)?;
        if objects.managed_dict_before == ABSENT || flags & MANAGED_DICT == 0 {
            let offset = self.pointer(class, objects.type_dict_offset)?.try_into().ok()?;
            return self.dict(self.pointer(object, offset)?);
        }
        let managed = object.wrapping_sub(objects.managed_dict_before.into());
        let values = match (self.layout.minor, self.word(managed, 0)?) {
            (11, 0) => self.pointer(managed.wrapping_sub(8), 0)?,
            (12, tagged) if tagged & 1 == 1 => tagged.wrapping_add(1),
            (13.., 0) if flags & INLINE_VALUES != 0 => {
                object.wrapping_add(self.word(class, objects.type_size)?)
            }
            (_, dict) => return self.dict(dict),
        };
        self.entries(self.pointer(class, objects.type_cached_keys)?, Some(values))
    }

    /// The nodes of a list that is linked through the field `next`, up to a limit.
    pub fn linked(&self, first: Option<u64>, next: u32, limit: usize) -> impl Iterator<Item = u64> {
        std::iter::successors(first, move |&node| self.pointer(node, next)).take(limit)
    }

    /// Newest first, so the main one is last.
    pub fn interpreters(&self, runtime: u64) -> impl Iterator<Item = u64> {
        let first = self.pointer(runtime, self.layout.runtime_interpreters);
        self.linked(first, self.layout.interpreter_next, 256)
    }

    pub fn has_subinterpreters(&self, runtime: u64) -> bool {
        self.interpreters(runtime).nth(1).is_some()
    }

    pub fn thread_states(&self, runtime: u64) -> impl Iterator<Item = u64> {
        let states = self.interpreters(runtime).flat_map(|interpreter| {
            let first = self.pointer(interpreter, self.layout.interpreter_threads);
            self.linked(first, self.layout.thread_next, usize::MAX)
        });
        states.take(1 << 15)
    }
}

/// A global of a module of the main interpreter, which may not have been imported yet.
#[derive(Default)]
pub(crate) struct Global {
    module: Option<u64>,
    value: Option<u64>,
    /// The extent of the dictionary that was last searched in vain.
    searched: (u64, u64),
}

impl Global {
    /// Takes the first of `names` that exists. Asking for one that is not there yet is cheap.
    pub fn get<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        runtime: u64,
        module: &str,
        names: &[&str],
    ) -> Option<u64> {
        if self.module.is_none() {
            let main = heap.interpreters(runtime).last()?;
            let modules = heap.pointer(main, heap.objects.interpreter_modules)?;
            self.module = self.search(heap, modules, &[module]);
        }
        if self.value.is_none() {
            self.value = self.search(heap, heap.slot(self.module?, 0)?, names);
        }
        self.value
    }

    fn search<M: Memory>(&mut self, heap: &Heap<M>, dict: u64, names: &[&str]) -> Option<u64> {
        let extent = heap.dict_extent(dict).filter(|&extent| extent != self.searched)?;
        let entries = heap.dict(dict)?;
        // Keys are only ever appended, until the table is replaced.
        let added = match extent.0 == self.searched.0 {
            true => extent.1.saturating_sub(self.searched.1) as usize,
            false => entries.len(),
        };
        self.searched = extent;
        let new = &entries[entries.len().saturating_sub(added.saturating_add(1))..];
        names.iter().find_map(|name| heap.find(new, name))
    }
}
