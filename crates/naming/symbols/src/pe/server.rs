//! Fetches PDBs from a symbol server.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::PdbId;
use crate::curl::{cache_home, curl, is_web_address};

pub struct Server {
    url: String,
    /// Laid out as a symbol store.
    pub cache: PathBuf,
}

impl Server {
    pub fn new(url: &str) -> Result<Self> {
        ensure!(
            is_web_address(url),
            "a symbol server's address starts with https:// or http://, and {url} does not"
        );
        let base =
            cache_home().context("there is no folder to keep symbols in: set XDG_CACHE_HOME")?;
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            cache: base.join("stackloom").join("symbols"),
        })
    }

    /// Keeps the file only if `open` takes it. An error means that asking again is of no use.
    pub fn fetch<T>(&self, id: &PdbId, open: impl Fn(File) -> Result<T>) -> Result<Option<T>> {
        // The name comes from a trace, and becomes part of a path and of an address.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-+ ".contains(&byte);
        if !id.name.bytes().all(is_plain) || !id.name.to_lowercase().ends_with(".pdb") {
            return Ok(None);
        }
        fs::create_dir_all(&self.cache).with_context(|| self.cache.display().to_string())?;
        let download = tempfile::NamedTempFile::new_in(&self.cache)?.into_temp_path();
        let name = id.name.replace(' ', "%20").replace('+', "%2B");
        let curl = curl()
            .args(["--user-agent", "Microsoft-Symbol-Server/10.0", "--write-out", "%{http_code}"])
            .arg("--output")
            .arg(&download)
            .arg(format!("{}/{name}/{}/{name}", self.url, id.key()))
            .output()
            .context("cannot run curl, which fetches the files; install it")?;
        ensure!(curl.status.success(), "{}", String::from_utf8_lossy(&curl.stderr).trim());
        match &*String::from_utf8_lossy(&curl.stdout) {
            "200" => {}
            // Stores on S3 say 403 of what they lack.
            "403" | "404" => return Ok(None),
            status => bail!("it answered with status {status}"),
        }
        let Ok(opened) = open(File::open(&download)?) else { return Ok(None) };
        let folder = self.cache.join(&id.name).join(id.key());
        fs::create_dir_all(&folder)?;
        download.persist(folder.join(&id.name))?;
        Ok(Some(opened))
    }
}
