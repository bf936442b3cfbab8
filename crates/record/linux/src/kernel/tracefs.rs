//! Finds tracepoints and their formats.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};

/// Made once, since unmounting is slow.
static PRIVATE_MOUNT: LazyLock<std::io::Result<OwnedFd>> =
    LazyLock::new(super::perf::private_tracefs);

pub struct Tracefs {
    events: PathBuf,
}

impl Tracefs {
    pub fn open() -> Result<Self> {
        let events = PathBuf::from("/sys/kernel/tracing/events");
        if events.exists() {
            return Ok(Self { events });
        }
        let mount = PRIVATE_MOUNT.as_ref().map_err(|error| {
            anyhow!("cannot read tracefs, which lists the tracepoints: {error}")
        })?;
        Ok(Self { events: format!("/proc/self/fd/{}/events", mount.as_raw_fd()).into() })
    }

    /// The subsystem and name of each tracepoint that `subsystem:name` matches, in order.
    pub fn matching(&self, pattern: &str) -> Vec<(String, String)> {
        let Some((subsystems, names)) = pattern.split_once(':') else { return Vec::new() };
        let mut found = Vec::new();
        // ftrace's own entries are not tracepoints.
        for subsystem in folders(self.events.clone(), subsystems).filter(|name| name != "ftrace") {
            let names = folders(self.events.join(&subsystem), names);
            found.extend(names.map(|name| (subsystem.clone(), name)));
        }
        found.sort();
        found
    }

    /// A tracepoint's id, and the text that describes its fields.
    pub fn describe(&self, subsystem: &str, name: &str) -> Result<(u16, String)> {
        let read = |file| fs::read_to_string(self.events.join(subsystem).join(name).join(file));
        Ok((read("id")?.trim().parse()?, read("format")?))
    }
}

fn folders(parent: PathBuf, pattern: &str) -> impl Iterator<Item = String> + use<> {
    let pattern = wildmatch::WildMatch::new_case_insensitive(pattern);
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(move |name| pattern.matches(name))
}

/// The tracepoints of this kernel that `subsystem:name` matches, where `*` is any run of letters.
pub fn tracepoints_matching(pattern: &str) -> Result<Vec<String>> {
    let found = Tracefs::open()?.matching(pattern);
    Ok(found.into_iter().map(|(subsystem, name)| format!("{subsystem}:{name}")).collect())
}
