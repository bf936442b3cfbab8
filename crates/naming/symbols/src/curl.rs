//! Fetches from symbol servers with `curl`: Windows, macOS and nearly every Linux have it, and it
//! knows the machine's proxies and certificates.

use std::path::PathBuf;
use std::process::{Command, Stdio};

const LARGEST_FILE: &str = "16G";

/// The command, without its output and its address.
pub(crate) fn curl() -> Command {
    let mut command = Command::new("curl");
    command
        .args(["--silent", "--show-error", "--location", "--globoff", "--proto", "=http,https"])
        .args(["--connect-timeout", "10", "--speed-time", "30", "--max-filesize", LARGEST_FILE])
        .stdin(Stdio::null());
    command
}

pub(crate) fn is_web_address(url: &str) -> bool {
    url.starts_with("https://") || url.starts_with("http://")
}

/// The user's folder for caches.
pub(crate) fn cache_home() -> Option<PathBuf> {
    let named = ["XDG_CACHE_HOME", "LOCALAPPDATA"].into_iter().filter_map(std::env::var_os);
    let named = named.map(PathBuf::from).find(|path| path.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}
