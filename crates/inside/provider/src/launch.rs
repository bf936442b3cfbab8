//! What a launched command needs in its environment.

use std::env;
use std::ffi::OsString;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{Installation, hooks, os};

/// The tokens of the recordings that a process was launched under, separated by spaces.
pub(crate) const TOKENS_VARIABLE: &str = "STACKLOOM_RECORDINGS";

/// An [`Instrument`], for the interpreters among a launched command's processes.
pub(crate) const INSTRUMENT_VARIABLE: &str = "STACKLOOM_INSTRUMENT";

/// Which calls to trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Instrument {
    pub c_calls: bool,
    /// If there are any, only these packages, and files whose paths start with one of these.
    pub include: Vec<String>,
    /// Packages, files, folders, and modules of C functions.
    pub ignore: Vec<String>,
}

/// Which of our libraries a command is started with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Preloads {
    pub frames: bool,
    pub heap: bool,
}

impl Preloads {
    pub fn environment(self) -> Result<Vec<(OsString, OsString)>> {
        match self == Self::default() {
            true => Ok(Vec::new()),
            false => hooks::environment(&Installation::find()?.package, self),
        }
    }
}

/// By this a launched command's descendants find their recorder, wherever they end up in the
/// tree of processes.
pub fn new_token() -> String {
    format!("{}-{:x}", os::network_namespace(), uuid::Uuid::new_v4().as_u64_pair().1)
}

pub fn launch_environment(
    token: &str,
    instrument: Option<&Instrument>,
    preloads: Preloads,
) -> Result<Vec<(OsString, OsString)>> {
    let tokens = match env::var(TOKENS_VARIABLE) {
        Ok(outer) => format!("{token} {outer}"),
        Err(_) => token.into(),
    };
    let mut variables = vec![(TOKENS_VARIABLE.into(), tokens.into())];
    if let Some(instrument) = instrument {
        let folder = Installation::find()?.package.join("_bootstrap").join("site");
        let own = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let path =
            env::join_paths([folder].into_iter().chain(own.iter().flat_map(env::split_paths)))
                .context("--instrument cannot put stackloom's folder on PYTHONPATH")?;
        variables.push(("PYTHONPATH".into(), path));
        variables.push((INSTRUMENT_VARIABLE.into(), instrument.lines()?.into()));
    }
    variables.extend(preloads.environment()?);
    Ok(variables)
}

impl Instrument {
    /// What `_bootstrap/site/sitecustomize.py` reads: the working folder, then a setting a line.
    fn lines(&self) -> Result<String> {
        let mut lines = vec![env::current_dir()?.display().to_string()];
        lines.extend(self.c_calls.then(|| "c_calls=1".into()));
        lines.extend(self.include.iter().map(|prefix| format!("include={prefix}")));
        lines.extend(self.ignore.iter().map(|path| format!("ignore={path}")));
        Ok(lines.join("\n"))
    }
}
