//! A few layers that are differentiated by hand.
