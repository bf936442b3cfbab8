//! The few facts about processes that the provider reads from `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;

/// Ends a walk up the tree even if pids are reused under it.
const MAX_ANCESTORS: usize = 256;

/// The entries of a folder that have numbers for names.
pub fn numbers_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// `pid`, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    let mut last = None;
    let next = move || {
        last = Some(last.map_or(Some(pid), parent)?);
        last
    };
    std::iter::from_fn(next).take(MAX_ANCESTORS)
}

fn parent(pid: u32) -> Option<u32> {
    stat_after_name(pid, 1)?.parse().ok().filter(|&parent| parent != 0)
}

/// By a signal, such as that of Ctrl-Z, or by a debugger.
pub fn is_stopped(pid: u32) -> bool {
    stat_after_name(pid, 0).is_some_and(|state| state.eq_ignore_ascii_case("t"))
}

pub fn has_ended(pid: u32) -> bool {
    stat_after_name(pid, 0).is_none_or(|state| state == "Z")
}

/// The name may hold anything. After it come the state and the parent.
fn stat_after_name(pid: u32, index: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    rest.split_whitespace().nth(index).map(String::from)
}

/// Tells a namespace from others of its kind. 0 if it cannot be read.
pub fn namespace(process: impl std::fmt::Display, kind: &str) -> u64 {
    fs::metadata(format!("/proc/{process}/ns/{kind}")).map_or(0, |metadata| metadata.ino())
}

/// The id that a thread has for itself.
pub fn inner_id(tid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    ids.split_whitespace().last()?.parse().ok()
}

/// What a recorder notes of a process while it is sure to be alive.
pub struct Identity {
    pid: u32,
    inner_pid: u32,
    name: String,
}

impl Identity {
    pub fn of(pid: u32) -> Self {
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let name = String::from_utf8_lossy(name.trim_ascii_end()).into();
        Self { pid, inner_pid: inner_id(pid).unwrap_or(pid), name }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The recorder's id for a thread that calls itself `inner`. In another pid namespace, a thread
    /// that is already gone keeps its own.
    pub fn tid(&self, inner: u32) -> u32 {
        if inner == self.inner_pid {
            return self.pid;
        }
        if self.inner_pid == self.pid {
            return inner;
        }
        // The thread in question is usually the newest.
        let tids: Vec<_> = numbers_in(&format!("/proc/{}/task", self.pid)).collect();
        tids.into_iter().rev().find(|&tid| inner_id(tid) == Some(inner)).unwrap_or(inner)
    }
}
