//! Keeps up with the code that a process has mapped.

use rustc_hash::FxHashSet;
use stackloom_resolve::linux::Files;
use stackloom_resolve::{Mapped, Resolver};

pub struct CodeMaps {
    pub pid: u32,
    /// What has been read, and not yet given to the resolver.
    unseen: Vec<Mapped>,
    /// The range and the inode of each mapping that has been.
    known: FxHashSet<(u64, u64, u64)>,
    code_size: Option<String>,
    is_checked: bool,
}

/// The size of a process's executable mappings, which is far cheaper to read than their list.
/// `None` once it has ended.
pub fn code_size(pid: u32) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find(|line| line.starts_with("VmLib:")).map(String::from)
}

impl CodeMaps {
    pub fn read(pid: u32, files: &Files) -> Self {
        let code_size = code_size(pid);
        let unseen = files.read_maps(pid).unwrap_or_default();
        Self { pid, unseen, known: FxHashSet::default(), code_size, is_checked: false }
    }

    pub fn may_have_changed(&mut self) {
        self.is_checked = false;
    }

    /// The samples at hand were taken before this looks, so it finds the code that they were in.
    pub fn update(&mut self, files: &Files, resolver: &mut Resolver) {
        if std::mem::replace(&mut self.is_checked, true) {
            return;
        }
        let code_size = code_size(self.pid);
        if code_size.is_some() && code_size != self.code_size {
            self.code_size = code_size;
            self.unseen.extend(files.read_maps(self.pid).unwrap_or_default());
        }
        if self.unseen.is_empty() {
            return;
        }
        let key =
            |mapped: &Mapped| (mapped.mapping.start, mapped.mapping.end, mapped.mapping.inode);
        let present = self.unseen.iter().map(key).collect();
        for mapped in self.unseen.drain(..).filter(|mapped| self.known.insert(key(mapped))) {
            resolver.map(self.pid, mapped);
        }
        self.known = present;
    }
}
