//! Serves the viewer's page and answers its queries.
