/* An intrusive, circular list. A node that is in no list points to itself. */
#pragma once

#include "base/util.h"

struct list {
    struct list *previous, *next;
};

static inline void list_init(struct list *node)
{
    node->previous = node->next = node;
}

/* For a head: it has no nodes. For a node: it is in no list. */
static inline bool list_empty(const struct list *node)
{
    return node->next == node;
}

static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* The node must be in no list. */
static inline void list_append(struct list *head, struct list *node)
{
    node->previous = head->previous;
    node->next = head;
    head->previous->next = node;
    head->previous = node;
}

/* Removes and returns the first node of a list that has one. */
static inline struct list *list_pop(struct list *head)
{
    struct list *node = head->next;
    head->next = node->next;
    node->next->previous = head;
    list_init(node);
    return node;
}

/* Moves every node of `from` to the end of `head`. */
static inline void list_splice(struct list *head, struct list *from)
{
    if (list_empty(from))
        return;
    // NOLINTNEXTLINE(*unix.Malloc): it loses track of which nodes a list still has
    from->next->previous = head->previous;
    head->previous->next = from->next;
    from->previous->next = head;
    head->previous = from->previous;
    list_init(from);
}

#define LIST_POP(head, type, member) CONTAINER_OF(list_pop(head), type, member)

/* Visits each item. The body may remove or free that item, and no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and names
#define LIST_EACH(type, item, head, member)                                                        \
    for (type *item = CONTAINER_OF((head)->next, type, member), *item##_after = NULL;              \
         (const char *)item + offsetof(type, member) != (const char *)(head) &&                    \
         (item##_after = CONTAINER_OF(item->member.next, type, member), true);                     \
         item = item##_after)
// NOLINTEND(bugprone-macro-parentheses)
