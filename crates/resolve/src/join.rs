//! Decides which native frame runs each Python frame.

use stackloom_cpython::PythonFrame;
use stackloom_symbols::NativeFrame;

use crate::roles::Role;

/// A greenlet begins on top of whatever stack first switched to it. Gives the number of native
/// frames that are its own, if one is running.
pub(crate) fn greenlet_depth(roles: &[Role]) -> Option<usize> {
    let evaluator = roles.iter().position(|&role| role == Role::Evaluator)?;
    let start = roles[evaluator..].iter().position(|&role| role == Role::Greenlet)?;
    Some(evaluator + start + 1)
}

/// Fills `inner` with, for each native frame, how many Python frames lie nearer the leaf than it.
/// Everything is leaf first. `is_whole` says that neither kind of frame was cut.
pub(crate) fn join(
    native: &[NativeFrame],
    roles: &[Role],
    python: &[PythonFrame],
    is_whole: bool,
    inner: &mut Vec<usize>,
) {
    inner.clear();
    match python.first() {
        Some(PythonFrame { entry: 1, .. }) => {
            by_count(native, roles, python.len(), is_whole, inner)
        }
        _ => by_address(native, roles, python, inner),
    }
}

/// From 3.11, a run of Python frames ends at a record inside the native frame that runs it.
fn by_address(
    native: &[NativeFrame],
    roles: &[Role],
    python: &[PythonFrame],
    inner: &mut Vec<usize>,
) {
    let mut runs = (1..).zip(python).filter(|(_, frame)| frame.entry != 0).peekable();
    let mut placed = 0;
    for (index, role) in roles.iter().enumerate() {
        let end = native.get(index + 1).map_or(0, |caller| caller.sp);
        while let Some((count, _)) = runs.next_if(|(_, frame)| frame.entry < end) {
            placed = count;
        }
        // A walk that was cut has no record for its outermost run.
        if runs.peek().is_none() && *role == Role::Evaluator && inner.last() == Some(&placed) {
            placed = python.len();
        }
        inner.push(placed);
    }
}

/// Before 3.11, each call of the evaluator runs one Python frame. Only the innermost call may have
/// none, as it begins or ends, so a whole stack is counted from the root.
fn by_count(
    native: &[NativeFrame],
    roles: &[Role],
    frames: usize,
    is_whole: bool,
    inner: &mut Vec<usize>,
) {
    let size = |index: usize| native.get(index + 1).map(|caller| caller.sp - native[index].sp);
    let named = roles.iter().filter(|&&role| role == Role::Evaluator).count();
    // In a stripped build the evaluator's cold part has no name, but it has the same frame.
    let usual_size = roles.iter().rposition(|&role| role == Role::Evaluator).and_then(size);
    let is_evaluator = |index: usize| match roles[index] {
        Role::Evaluator => true,
        Role::Unnamed => named < frames && usual_size.is_some() && size(index) == usual_size,
        _ => false,
    };
    let calls = (0..roles.len()).filter(|&index| is_evaluator(index)).count();
    let mut passed = 0;
    for index in 0..roles.len() {
        passed += usize::from(is_evaluator(index));
        inner.push(match passed {
            0 => 0,
            _ if is_whole => (passed + frames).saturating_sub(calls),
            _ => passed.min(frames),
        });
    }
}
