//! The Python names of functions that Cython, mypyc and Nuitka have compiled, and Cython's lines.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::debug_files::ProcessFiles;
use crate::dwarf::SourceFrame;

const MAX_SOURCE_BYTES: u64 = 32 << 20;

/// `None` for any other symbol.
pub(crate) fn python_name(symbol: &str) -> Option<String> {
    // What follows a dot names a compiler's clone of the function.
    let symbol = symbol.split('.').next()?;
    let name = cython(symbol).or_else(|| mypyc(symbol)).or_else(|| nuitka(symbol));
    name.filter(|name| !name.is_empty() && !name.ends_with('.'))
}

/// `__pyx_pw_3pkg_5Shape_1area`: a kind, scopes with their lengths, perhaps a counter, the name.
fn cython(symbol: &str) -> Option<String> {
    let start = if symbol.starts_with("__pyx_fuse_") { symbol.rfind("__pyx_")? } else { 0 };
    let (kind, mut rest) = symbol[start..].strip_prefix("__pyx_")?.split_once('_')?;
    let has_counter = match kind {
        "pw" | "gb" => true,
        "f" | "pf" => false,
        _ => return None,
    };
    let mut name = String::new();
    while let Some((scope, after)) = cython_scope(rest) {
        if has_counter && !after.starts_with(|next: char| next.is_ascii_digit()) {
            break;
        }
        name.extend([scope, "."]);
        rest = after;
    }
    (!name.is_empty()).then(|| name + without_number(rest))
}

fn cython_scope(text: &str) -> Option<(&str, &str)> {
    let rest = without_number(text);
    let length = text[..text.len() - rest.len()].parse().ok()?;
    let (scope, after) = rest.split_at_checked(length)?;
    // In `2__init__`, the number is a counter.
    let after =
        after.strip_prefix('_').filter(|after| !after.is_empty() && !scope.starts_with("__"))?;
    Some((scope, after))
}

fn without_number(text: &str) -> &str {
    text.trim_start_matches(|first: char| first.is_ascii_digit())
}

/// `CPyDef_shapes___Shape___area`, or its wrapper `CPyPy_…`.
fn mypyc(symbol: &str) -> Option<String> {
    let rest = symbol.strip_prefix("CPyDef_").or_else(|| symbol.strip_prefix("CPyPy_"))?;
    // A name's own underscores follow the three that stand for a dot.
    let (first, rest) = rest.split_at(rest.len() - rest.trim_start_matches('_').len());
    Some(format!("{first}{}", rest.replace("___", ".")))
}

/// `impl_shapes$$$function__2_area`, with one such part for each function around it.
fn nuitka(symbol: &str) -> Option<String> {
    let (_, last) = symbol.strip_prefix("impl_")?.rsplit_once("$$$function__")?;
    Some(without_number(last).strip_prefix('_')?.into())
}

pub(crate) fn is_cython_source(path: &str) -> bool {
    [".pyx", ".pxd", ".pxi", ".py"].iter().any(|extension| path.ends_with(extension))
}

/// The comments by which Cython's C files say which line each stretch of code was made from.
#[derive(Default)]
pub(crate) struct CythonSources(FxHashMap<String, Vec<Marker>>);

struct Marker {
    c_line: u32,
    file: String,
    line: u32,
}

impl CythonSources {
    pub fn trace_back(&mut self, files: ProcessFiles, frame: &mut SourceFrame) -> Option<()> {
        let c_file = Path::new(&frame.file);
        c_file.extension().filter(|it| ["c", "cpp", "cxx"].iter().any(|known| it == known))?;
        let markers = self.0.entry(frame.file.clone()).or_insert_with(|| {
            files.files.source_file(files.pid, c_file).map(read_markers).unwrap_or_default()
        });
        let marker = markers[..markers.partition_point(|it| it.c_line <= frame.line)].last()?;
        // The comment's path starts at the folder of the build, and the C file lies beside its source.
        let source = c_file.with_file_name(Path::new(&marker.file).file_name()?);
        frame.file = source.to_string_lossy().into();
        frame.line = marker.line;
        Some(())
    }
}

/// Each is a line like `/* "shapes.pyx":12`.
fn read_markers(file: impl Read) -> Vec<Marker> {
    let lines = BufReader::new(file.take(MAX_SOURCE_BYTES)).split(b'\n').map_while(Result::ok);
    let markers = lines.zip(1..).filter_map(|(text, c_line)| {
        let comment = text.trim_ascii().strip_prefix(b"/* \"")?;
        let (file, line) = str::from_utf8(comment).ok()?.split_once("\":")?;
        Some(Marker { c_line, file: file.into(), line: line.parse().ok()? })
    });
    markers.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compiled_functions_get_their_python_names() {
        for (symbol, name) in [
            ("__pyx_f_2cy_inner", "cy.inner"),
            ("__pyx_pf_2cy_2outer.isra.0", "cy.outer"),
            ("__pyx_pw_2cy_3foo_bar", "cy.foo_bar"),
            ("__pyx_pw_6pandas_5_libs_5Index_11get_loc", "pandas._libs.Index.get_loc"),
            ("__pyx_pf_2cy_5Shape___init__", "cy.Shape.__init__"),
            ("__pyx_pf_2cy_5Shape_6__call__", "cy.Shape.__call__"),
            ("__pyx_fuse_0_1__pyx_f_2cy_add", "cy.add"),
            ("CPyDef_shapes___Shape_____init__", "shapes.Shape.__init__"),
            ("CPyDef___top_level__", "__top_level__"),
            ("impl___main__$$$function__2_rank", "rank"),
        ] {
            assert_eq!(python_name(symbol).as_deref(), Some(name));
        }
        for other in ["__pyx_tp_new_2cy_Shape", "__pyx_f_", "__pyx_f_9é_x", "CPyDef_", "impl_x"] {
            assert_eq!(python_name(other), None);
        }
    }
}
