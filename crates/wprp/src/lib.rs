//! Resolves WPR profiles to plain recording plans.
