//! Hands a dictionary to a handler again, if the handler neither kept nor changed it.
//!
//! Building an event's dictionaries costs far more than most handlers do. A handler can tell a
//! dictionary that was refilled from a new one only through a reference that it still holds, or a
//! change that it made. The reference count shows the first. The second shows in the word after
//! `ma_used`: a version up to Python 3.13, and from 3.14 the bits of the dictionary's watchers.

use std::ffi::c_int;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

const STAMP_OFFSET: usize = size_of::<PyObject>() + size_of::<isize>();

#[derive(Clone, Copy)]
pub struct Guard {
    /// False if this interpreter does not show changes, so that every dictionary is new.
    works: bool,
    watcher: Option<&'static watcher::Watcher>,
}

/// A dictionary as it was when a handler got it.
pub struct Sealed<'py> {
    pub dict: Bound<'py, PyDict>,
    stamp: u64,
}

impl Guard {
    pub fn new(py: Python<'_>) -> Self {
        let watcher = (py.version_info() >= (3, 14)).then(watcher::get).flatten();
        let guard = Self { works: !is_free_threaded(py).unwrap_or(true), watcher };
        Self { works: guard.works && guard.shows_changes(py).unwrap_or(false), ..guard }
    }

    fn shows_changes(self, py: Python<'_>) -> PyResult<bool> {
        let dict = PyDict::new(py);
        dict.set_item("key", 0)?;
        let sealed = self.seal(dict);
        let was_intact = self.is_intact(&sealed, 1);
        sealed.dict.set_item("key", 1)?;
        Ok(was_intact && !self.is_intact(&sealed, 1))
    }

    #[inline]
    pub fn seal<'py>(self, dict: Bound<'py, PyDict>) -> Sealed<'py> {
        if let Some(watcher) = self.watcher.filter(|_| self.works) {
            watcher.watch(&dict);
        }
        Sealed { stamp: if self.works { stamp(&dict) } else { 0 }, dict }
    }

    /// Whether it is unchanged, and has no references but those of its `owners`.
    #[inline]
    pub fn is_intact(self, sealed: &Sealed, owners: isize) -> bool {
        self.works
            && references(sealed.dict.as_ptr()) == owners
            && stamp(&sealed.dict) == sealed.stamp
    }
}

/// There, a reference count is split among threads, and a dictionary is laid out otherwise.
fn is_free_threaded(py: Python<'_>) -> PyResult<bool> {
    Ok(py.import("sys")?.getattr("version")?.extract::<String>()?.contains("free-threading"))
}

#[inline]
fn stamp(dict: &Bound<'_, PyDict>) -> u64 {
    // SAFETY: in every version, a dictionary has at least this word and two pointers after it.
    unsafe { dict.as_ptr().byte_add(STAMP_OFFSET).cast::<u64>().read_unaligned() }
}

#[inline]
fn references(object: *mut PyObject) -> isize {
    // SAFETY: the callers' objects are alive.
    unsafe { ffi::Py_REFCNT(object) }
}

/// The watcher functions are outside the stable ABI, and so are looked up at run time.
mod watcher {
    use std::sync::OnceLock;

    use super::*;

    type Callback =
        unsafe extern "C" fn(c_int, *mut PyObject, *mut PyObject, *mut PyObject) -> c_int;
    type Switch = unsafe extern "C" fn(c_int, *mut PyObject) -> c_int;

    pub struct Watcher {
        id: c_int,
        watch: Switch,
        unwatch: Switch,
    }

    static WATCHER: OnceLock<Option<Watcher>> = OnceLock::new();

    impl Watcher {
        pub fn watch(&self, dict: &Bound<'_, PyDict>) {
            // SAFETY: the id is registered, and the object is a dictionary.
            unsafe { (self.watch)(self.id, dict.as_ptr()) };
        }
    }

    /// Clearing the watcher's bit is what changes the stamp.
    unsafe extern "C" fn on_change(
        _: c_int,
        dict: *mut PyObject,
        _: *mut PyObject,
        _: *mut PyObject,
    ) -> c_int {
        // SAFETY: the interpreter passes a dictionary that this watcher watches.
        WATCHER.get().and_then(Option::as_ref).map_or(0, |it| unsafe { (it.unwatch)(it.id, dict) })
    }

    pub fn get() -> Option<&'static Watcher> {
        // SAFETY: these are the functions' documented types, and the caller is attached.
        let register = || unsafe {
            let add: unsafe extern "C" fn(Callback) -> c_int = find(c"PyDict_AddWatcher")?;
            let (watch, unwatch) = (find(c"PyDict_Watch")?, find(c"PyDict_Unwatch")?);
            let id = add(on_change);
            ffi::PyErr_Clear();
            (id >= 0).then_some(Watcher { id, watch, unwatch })
        };
        WATCHER.get_or_init(register).as_ref()
    }

    /// # Safety
    /// `Function` must be the type of the function of that name.
    #[cfg(unix)]
    unsafe fn find<Function>(name: &std::ffi::CStr) -> Option<Function> {
        // SAFETY: the name is terminated, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }

    #[cfg(not(unix))]
    unsafe fn find<Function>(_: &std::ffi::CStr) -> Option<Function> {
        None
    }
}

/// What a key of a [`Form`] holds: a number, or the address of an object that the dictionary owns.
type Held = u64;

/// A dictionary that is filled with the same keys in the same order for each event. Only the
/// values that differ from the last event's are stored.
pub struct Form<'py> {
    pub dict: Bound<'py, PyDict>,
    held: Vec<Held>,
    position: usize,
}

/// A [`Form`] between two events.
pub struct Filled<'py> {
    sealed: Sealed<'py>,
    held: Vec<Held>,
}

impl<'py> Filled<'py> {
    #[inline]
    pub fn reopen(self, guard: Guard, owners: isize) -> Option<Form<'py>> {
        guard.is_intact(&self.sealed, owners).then_some(Form {
            dict: self.sealed.dict,
            held: self.held,
            position: 0,
        })
    }

    pub fn dict(&self) -> &Bound<'py, PyDict> {
        &self.sealed.dict
    }
}

impl<'py> Form<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Self { dict: PyDict::new(py), held: Vec::with_capacity(24), position: 0 }
    }

    #[inline]
    pub fn seal(self, guard: Guard) -> Filled<'py> {
        Filled { sealed: guard.seal(self.dict), held: self.held }
    }

    #[inline]
    pub fn number(&mut self, key: &Bound<'py, PyString>, number: u64) -> PyResult<()> {
        if self.advance(number) { self.dict.set_item(key, number) } else { Ok(()) }
    }

    #[inline]
    pub fn object<T>(
        &mut self,
        key: &Bound<'py, PyString>,
        object: &Bound<'py, T>,
    ) -> PyResult<()> {
        if self.advance(object.as_ptr() as Held) {
            self.dict.set_item(key, object.as_any())
        } else {
            Ok(())
        }
    }

    /// A list of the handler's own, with one immutable item or none.
    #[inline]
    pub fn short_list(
        &mut self,
        key: &Bound<'py, PyString>,
        item: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let is_as_new = |list: *mut PyObject| {
            // SAFETY: the dictionary was intact, so it still owns the list that this key was given.
            references(list) == 1
                && unsafe {
                    ffi::PyList_Size(list) == isize::from(item.is_some())
                        && item.is_none_or(|item| ffi::PyList_GetItem(list, 0) == item.as_ptr())
                }
        };
        if self.held.get(self.position).is_some_and(|&list| is_as_new(list as *mut PyObject)) {
            self.position += 1;
            return Ok(());
        }
        self.object(key, &PyList::new(self.dict.py(), item)?)
    }

    /// For a key whose value the caller removes again before the next event.
    #[inline]
    pub fn lend<T>(&mut self, key: &Bound<'py, PyString>, object: &Bound<'py, T>) -> PyResult<()> {
        self.dict.set_item(key, object.as_any())
    }

    /// Says whether the next key's value has to be stored.
    #[inline]
    fn advance(&mut self, value: Held) -> bool {
        self.position += 1;
        match self.held.get_mut(self.position - 1) {
            Some(held) => std::mem::replace(held, value) != value,
            None => {
                self.held.push(value);
                true
            }
        }
    }
}
