//! Tells which CPython a binary is from what it exports, whatever the file is called.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};

use crate::generated::KNOWN;
use crate::{ABSENT, Memory, Offsets};

/// No struct that an offset points into is anywhere near this large.
const MAX_OFFSET: u64 = 1 << 20;

/// The collector of 3.14.0 to 3.14.4 resets its count of new objects only as it ends.
const INCREMENTAL_COLLECTOR: RangeInclusive<u32> = 0x03_0e_00..=0x03_0e_04;

impl Offsets {
    /// Those of each supported version, as it was released.
    pub fn released() -> impl ExactSizeIterator<Item = Self> {
        KNOWN.iter().map(|known| known.offsets)
    }

    /// `export` gives the address of an exported symbol in `image`, which is the binary's file or
    /// its loaded form. `None` means that it holds no interpreter; an error names one that cannot
    /// be read.
    pub fn detect(
        export: impl Fn(&str) -> Option<u64>,
        image: &impl Memory,
    ) -> Option<Result<Self>> {
        export("PyEval_EvalCode")?;
        Some(Self::of_interpreter(&export, image))
    }

    fn of_interpreter(export: &dyn Fn(&str) -> Option<u64>, image: &impl Memory) -> Result<Self> {
        let version = export("Py_Version").and_then(|address| image.u32(address));
        let (major, minor) = match version {
            Some(version) => (version >> 24, version >> 16 & 0xff),
            None if export("Py_NewRef").is_some() => (3, 10),
            None if export("PyFrame_GetBack").is_some() => (3, 9),
            None => bail!("it is older than Python 3.9"),
        };
        let runtime = export("_PyRuntime").context("it does not export `_PyRuntime`")?;
        ensure!(
            minor >= 13 || export("_Py_ForgetReference").is_none(),
            "it was built with Py_TRACE_REFS"
        );
        // `_Py_DebugOffsets` is the start of `_PyRuntime`: a cookie, the version, this flag.
        let free_threaded = minor >= 13 && image.u64(runtime.wrapping_add(16)) == Some(1);
        let known = KNOWN.iter().find(|known| {
            let layout = &known.offsets.layout;
            (3, layout.minor, layout.free_threaded == 1) == (major, minor, free_threaded)
        });
        let known = known.with_context(|| {
            format!("Python {major}.{minor} is newer than this version of stackloom")
        })?;

        let mut offsets = known.offsets;
        let unlike = || format!("its structures are not those of a release of Python 3.{minor}");
        let stated = |position: usize| {
            let offset = image.u64(runtime.wrapping_add(position as u64));
            offset.filter(|&offset| offset < MAX_OFFSET).map(|offset| offset as u32)
        };
        for &(position, field) in known.checks {
            ensure!(stated(position) == Some(*field(&mut offsets)), unlike());
        }
        for &(position, released, field) in known.anchors {
            let moved = *field(&mut offsets) + stated(position).with_context(unlike)?;
            *field(&mut offsets) = moved.checked_sub(released).with_context(unlike)?;
        }
        if version.is_some_and(|version| INCREMENTAL_COLLECTOR.contains(&(version >> 8))) {
            offsets.layout.interpreter_young_count = ABSENT;
        }
        if cfg!(target_arch = "aarch64") {
            // Each of the GIL's two mutexes is 8 bytes longer in glibc there.
            offsets.layout.gil_size += 16;
            if offsets.layout.interpreter_stopped_by != ABSENT {
                offsets.layout.interpreter_stopped_by += 16;
            }
        }
        Ok(offsets)
    }
}
