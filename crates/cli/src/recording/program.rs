//! Finds a command's program on Windows.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// Looks as a shell does. The standard library would look beside this program before PATH, and so
/// take the `python` of stackloom's own environment, and it finds no `.cmd` or `.bat` by its stem.
pub fn find_program(name: &OsStr) -> PathBuf {
    let (name, path) = (Path::new(name), std::env::var_os("PATH").unwrap_or_default());
    let on_path = std::env::split_paths(&path).filter(|_| name.components().count() == 1);
    let mut places = on_path.chain([PathBuf::from(".")]).map(|folder| folder.join(name));
    let found = places.find_map(|place| {
        let completed = ["com", "exe", "bat", "cmd"].map(|kind| place.with_added_extension(kind));
        let as_named = place.extension().is_some().then_some(place);
        as_named.into_iter().chain(completed).find(|file| file.is_file())
    });
    found.and_then(|file| std::path::absolute(file).ok()).unwrap_or(name.into())
}
