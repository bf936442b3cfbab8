//! Running other programs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    let arguments: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
    ensure!(status.success(), "`{program} {}` failed ({status})", arguments.join(" "));
    Ok(())
}

pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments.split_whitespace());
    command
}

/// The virtual environment that holds the tests' and benchmarks' Python packages.
pub struct Venv(PathBuf);

impl Venv {
    pub fn with(requirements: &str) -> Result<Self> {
        let venv = Self(root().join("target/venv/bin"));
        if !venv.0.join("pip").exists() {
            run(Command::new("python3").args(["-m", "venv", "--clear", "target/venv"]))?;
        }
        run(venv.python("-m pip install --quiet --requirement").arg(requirements))?;
        Ok(venv)
    }

    /// Its interpreter, with its programs first on the PATH.
    pub fn python(&self, arguments: &str) -> Command {
        let mut path = self.0.clone().into_os_string();
        path.push(":");
        path.push(std::env::var_os("PATH").unwrap_or_default());
        let mut command = Command::new(self.0.join("python"));
        command.args(arguments.split_whitespace()).env("PATH", path);
        command
    }
}

/// The names of a folder's files that have this extension, without it and in order.
pub fn stems(folder: &str, extension: &str) -> Result<Vec<String>> {
    let mut stems = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        stems.extend(name.strip_suffix(&format!(".{extension}")).map(Into::into));
    }
    stems.sort();
    Ok(stems)
}
