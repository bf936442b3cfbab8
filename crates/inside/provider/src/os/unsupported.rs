//! A system on which processes and recorders cannot meet: nobody ever listens.

use std::io;
use std::ops::Deref;
use std::sync::OnceLock;
use std::time::Instant;

use crate::Options;
use crate::recorder::Attacher;
use crate::shared::{Header, Part};
use crate::view::View;

pub fn monotonic() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed().as_nanos() as u64
}

pub fn cycles_are_reliable() -> bool {
    false
}

pub fn thread_id() -> u32 {
    0
}

pub fn in_forked_child(_: extern "C" fn()) {}

pub fn network_namespace() -> u64 {
    0
}

pub fn announce(_: Result<&Memory, &io::Error>) {}

pub unsafe fn unmap(_: *mut std::ffi::c_void, _: usize) {}

pub enum Memory {}

impl Memory {
    pub fn create() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn view<T: Part>(&self, _: usize) -> io::Result<View<T>> {
        match *self {}
    }

    pub unsafe fn abandon(&self) {}

    pub fn claim(&self, _: usize) -> bool {
        false
    }

    pub fn release(&self, _: usize) {}

    pub fn owner_lives(&self) -> bool {
        false
    }
}

impl Deref for Memory {
    type Target = Header;

    fn deref(&self) -> &Header {
        match *self {}
    }
}

pub enum Identity {}

impl Identity {
    pub fn name(&self) -> &str {
        match *self {}
    }

    pub fn tid(&self, _: u32) -> u32 {
        match *self {}
    }
}

pub struct Finder;

impl Finder {
    pub fn start(_: &Options, _: Attacher) -> io::Result<Self> {
        Ok(Self)
    }
}
