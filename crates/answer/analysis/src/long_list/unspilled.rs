//! On other systems than Linux, every list stays in memory.

use std::convert::Infallible;
use std::marker::PhantomData;

pub struct Spilled<T>(Infallible, PhantomData<T>);

impl<T> Spilled<T> {
    pub fn of(_: &[T]) -> Option<Self> {
        None
    }

    pub fn grow(&mut self) -> Option<()> {
        match self.0 {}
    }

    pub fn has_room(&self) -> bool {
        match self.0 {}
    }

    pub fn push(&mut self, _: T) {
        match self.0 {}
    }

    pub fn truncate(&mut self, _: usize) {
        match self.0 {}
    }

    pub fn items(&self) -> &[T] {
        match self.0 {}
    }

    pub fn items_mut(&mut self) -> &mut [T] {
        match self.0 {}
    }
}
